"""Rules of the layout that import-linter cannot hold."""

import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

SOURCES = [x for x in (ROOT / "harness").rglob("*") if x.suffix in (".py", ".jinja", ".html", ".js", ".toml", ".c")]


@pytest.mark.parametrize(
    ("package", "pattern"),
    [
        ("ctranslate2", r"ctranslate|\bct2|(?<!pytorch_)model\.bin|vocabulary\.(json|txt)|multi_query_attention"),
        ("llama_cpp", r"llama.cpp|gguf|ggml"),
        ("onnxruntime", "onnx"),
    ],
)
def test_only_its_package_and_the_registry_name_an_engine_or_its_files(package, pattern):
    naming = {x.relative_to(ROOT / "harness").parts[:2] for x in SOURCES if re.search(pattern, x.read_text(), re.I)}
    assert naming == {("engines", package), ("registry.py",)}


def test_the_coordinator_imports_no_model_library():
    """A step imports its own inside its function, so import-linter cannot tell."""
    light = [*(ROOT / "harness").glob("engines/*/e[nx][gp]*.py"), *(ROOT / "harness").glob("engines/*/artifact.py")]
    for package in ("cli", "instances", "runner", "report", "matrix", "case", "compare", "core"):
        light += (ROOT / "harness" / package).rglob("*.py")
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in light]
    heavy = ["torch", "transformers", "ctranslate2", "onnxruntime"]
    program = f"import sys, harness.checks, harness.results, harness.pytest_session, {', '.join(names)}\n"
    program += f"print([name for name in {heavy} if name in sys.modules])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stdout + done.stderr


def test_nothing_outside_the_instances_asks_whether_a_target_is_a_server():
    """A case file and the command line take a URL in. From there on, code asks the driver or for a capability."""
    asks = re.compile(
        r"\.url\b|\.launcher\b(?!\()|\bis_a_server|(if|and|or|not) [\w.]+\.server\b|== (registry\.)?SERVER"
    )
    found = {str(x.relative_to(ROOT / "harness")) for x in SOURCES if asks.search(x.read_text())}
    reads_input = {"case/case.py", "case/schema.py", "runner/check.py", "case/options.py", "registry.py"}
    reads_input |= {"cli/init.py", "cli/fix.py", "cli/record_artifacts.py"}
    assert {x for x in found if not x.startswith(("instances/", "engines/"))} <= reads_input
    assert "instances/drivers.py" in found


@pytest.mark.slow
def test_the_benchmarks_call_what_the_harness_has():
    """They take too long for CI to run, so nothing else notices when a function that they call changes."""
    line = [sys.executable, "-m", "mypy", "--no-error-summary", "benchmarks"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode in (0, 1) and not done.stderr, done.stdout + done.stderr
    assert re.findall(r"^benchmarks/.*\[(?:call-arg|attr-defined|import-not-found)\]$", done.stdout, re.M) == []


def test_the_tests_do_not_import_the_benchmarks():
    imports = re.compile(r"^\s*(from|import) benchmarks", re.M)
    assert [path for path in (ROOT / "tests").rglob("*.py") if imports.search(path.read_text())] == []


@pytest.mark.slow
def test_the_comparators_tests_run_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-o",
        f"pythonpath={tmp_path} {ROOT}",
        "tests/compare",
    ]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout
