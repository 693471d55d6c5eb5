"""Rules of the layout that import-linter cannot hold."""

import ast
import re
import subprocess
import sys
from collections import Counter
from typing import get_args

import pytest

from harness.wire import jobs
from harness.wire.messages import Job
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


def test_no_two_classes_have_one_name():
    trees = [ast.parse(path.read_text()) for path in SOURCES if path.suffix == ".py"]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_each_jobs_module_takes_that_job_and_returns_what_it_promises():
    """A worker finds the module by its name, so mypy cannot."""
    for job in Job.__subclasses__():
        tree = ast.parse((ROOT / f"harness/worker/jobs/{job.module}.py").read_text())
        (run,) = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "run"]
        (promised,) = get_args(job.__orig_bases__[0])
        returned = eval(ast.unparse(run.returns), vars(jobs) | {"Difference": tuple[str, str]})
        assert (ast.unparse(run.args.args[1].annotation), returned or type(None)) == (job.__name__, promised)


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
