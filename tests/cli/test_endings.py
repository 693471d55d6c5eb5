"""However a run ends, no report says that it passed unless it did."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile

import pytest

import harness
from harness.cluster.pool import Pool
from harness.support import cache
from tests.conftest import ASSETS, ROOT
from tests.helpers import eventually, write_case
from tests.models import LLAMA

CT2 = {"backend": "ctranslate2"}
TINY = ("tiny-llama", "--variants", "ct2", "--dtypes", "float32")


@pytest.fixture
def earlier(tmp_path):
    """The folder of a run that passed."""
    folder = shutil.copytree(ROOT / "tests/formats/report-1", tmp_path / "reports/latest")
    (folder / "junit.xml").write_text("<passed/>")
    return folder


def is_superseded(folder):
    statuses = [json.loads((x / "report.json").read_text())["exit_status"] for x in (folder, folder / "superseded")]
    junit = folder / "junit.xml"
    return statuses[0] != 0 and statuses[1] == 0 and not (junit.exists() and junit.read_text() == "<passed/>")


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "tiny-llama", "--rnaks", "2"],
        ["check"],
        ["explain", "nothing"],
        ["bisect", "nothing", "--package", "x", "--from", "1", "--to", "2"],
        ["matrix", "damaged", "--vary", "numpy=2.4.6"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_wrong_call_supersedes_the_earlier_report(command, earlier, tmp_path, arguments):
    write_case(tmp_path, "damaged", reference={"architecture": LLAMA}, variants={"x": CT2 | {"path": "."}})
    assert (command(*arguments).returncode, is_superseded(earlier)) == (2, True)
    assert harness.load_results(earlier).exit_status == 2


def test_so_does_one_from_python_and_help_does_not(command, earlier):
    assert command("run", "--help").returncode == 0
    assert harness.load_results(earlier).exit_status == 0
    with pytest.raises(harness.HarnessError):
        harness.run_cases("tiny-llama", rnaks=2, report_dir=earlier)
    assert is_superseded(earlier)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["killed", "Ctrl-C"])
def test_an_end_during_the_first_imports(earlier, tmp_path, ending):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/typer.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(60)\n")
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'slow'}:{ROOT}"}
    line = [sys.executable, "-m", "harness", "run", f"--report-dir={earlier}"]
    with subprocess.Popen(line, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as process:
        assert eventually((tmp_path / "importing").exists)
        process.send_signal(ending)
        said = process.communicate()[1]
    assert is_superseded(earlier)
    assert ending == signal.SIGKILL or (process.returncode, said) == (3, "harness: Interrupted.\n")


def test_off_linux_help_works_and_a_run_is_one_line():
    script = "import sys, harness.cli, typer; sys.platform = 'darwin'; sys.modules['fcntl'] = None; harness.cli.main()"
    helping, running = (
        subprocess.run([sys.executable, "-c", script, x], capture_output=True, text=True) for x in ("--help", "doctor")
    )
    assert (helping.returncode, running.returncode, running.stderr.count("\n")) == (0, 2, 1)
    assert "only on Linux" in running.stderr


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_off_linux_python_and_pytest_say_so_too(tmp_path, system):
    write_case(tmp_path, "x", reference={"architecture": LLAMA}, variants={"x": CT2})
    elsewhere = f"sys.platform = {system!r}; sys.modules['fcntl'] = None; ctypes.CDLL = None"
    in_python = f"import ctypes, sys; {elsewhere}; import harness; harness.check('a', 'b')"
    (tmp_path / "conftest.py").write_text(f"import ctypes, sys\ndef pytest_collection(): {elsewhere}")
    called, collected = (
        subprocess.run([sys.executable, *line], capture_output=True, text=True, cwd=tmp_path)
        for line in (["-c", in_python], ["-m", "pytest", "cases"])
    )
    assert called.stderr.splitlines()[-1].endswith(
        f"HarnessError: The harness runs only on Linux, and this is {system}. Use a container, or WSL."
    )
    assert (collected.returncode, "only on Linux" in collected.stdout, "Traceback" in collected.stdout) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize("broken", [{"path": "gone"}, {"pth": "x"}], ids=["when it runs", "when it is collected"])
@pytest.mark.slow
def test_under_pytest_a_broken_case_fails_the_report_too(command, earlier, tmp_path, broken):
    write_case(tmp_path, "broken", reference={"architecture": LLAMA}, variants={"x": CT2 | broken})
    write_case(tmp_path, "sound", reference={"architecture": LLAMA}, variants={"x": CT2})
    goldens = ("--harness-goldens", tmp_path.parent / "shared-goldens")
    assert command("cases", *goldens, module="pytest").returncode in (1, 2)
    assert (is_superseded(earlier), harness.load_results(earlier).exit_status) == (True, 2)


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("ctranslate2/__init__.py", "raise OSError('libfoo.so: cannot open shared object file')"),
        (
            "ctranslate2/converters/__init__.py",
            "import ctypes\nTransformersConverter.convert = lambda *_: ctypes.string_at(0)",
        ),
        ("ctranslate2/converters/__init__.py", "TransformersConverter.convert = lambda *_: [][0]"),
    ],
    ids=["does not import", "segfaults in its converter", "raises in its converter"],
)
@pytest.mark.slow
def test_a_release_that_installs_and_then_breaks_is_a_crash(call, tmp_path, module, code):
    (sound,) = (ASSETS / "wheels").glob("ctranslate2-4.8.5-*")
    with zipfile.ZipFile(sound) as source, zipfile.ZipFile(tmp_path / sound.name, "w") as broken:
        for name in source.namelist():
            broken.writestr(name, source.read(name) + (f"\n{code}\n".encode() if name == module else b""))
    done = call("matrix", *TINY, "--vary", f"ctranslate2={sound.name}", "--wheels", ASSETS / "wheels")
    (cell,) = harness.load_results(tmp_path / "reports/latest").cells
    assert (done.returncode, cell.verdict, "Traceback" in done.stdout) == (1, "crash", False)


@pytest.mark.parametrize(("variants", "vary"), [("sharded", "ctranslate2=4.8.5"), ("ct2", "urllib3=latest")])
def test_a_matrix_that_never_used_the_varied_package_is_incomplete(call, variants, vary):
    line = ("tiny-llama", "--variants", variants, "--dtypes", "float32", "--vary", vary, "--wheels", ASSETS / "wheels")
    done = call("matrix", *line)
    assert (done.returncode, f"used the versions of {vary.partition('=')[0]}" in done.stdout) == (3, True)


def test_work_that_a_kill_left_is_cleared_and_a_running_ones_is_not():
    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    with cache.work_folder() as running:
        (left := running.with_name(f"{ended.pid}@{socket.gethostname()}@x")).mkdir()
        (elsewhere := running.with_name(f"{ended.pid}@another-host@x")).mkdir()
        with Pool():
            assert (left.exists(), running.exists(), elsewhere.exists()) == (False, True, True)


@pytest.mark.slow
def test_a_full_disk_is_named(command, tmp_path):
    (tmp_path / "small").mkdir()
    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=300k x small && exec "$@"',
        "sh",
    ]
    if subprocess.run([*mounted, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    done = command("run", *TINY, before=mounted, env={"HARNESS_CACHE": "small"})
    assert (done.returncode, "the disk is full" in done.stderr) == (2, True), done.stderr
