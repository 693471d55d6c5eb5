import os
import shutil

import pytest

from harness.report.model import load_report
from tests.servers import running


def needs(*names, variable="HARNESS_TEST_EXTRAS"):
    lacking = [name for name in names if not running.is_installed(name)]
    assert not (lacking and os.environ.get(variable) and shutil.which("micromamba")), lacking
    return pytest.mark.skipif(bool(lacking), reason=f"it takes {lacking}: make test-servers")


@pytest.fixture(scope="session")
def sound(ggufs):
    with running.llama_server(ggufs["F32"]) as url:
        yield url


@pytest.fixture
def check(call, chat_model, tmp_path):
    """Gives the finished command, with its one cell."""

    def check_server(url, *flags):
        done = call("check", chat_model, url, *flags)
        done.cell = load_report(tmp_path / "reports/latest").cells[0] if done.returncode != 2 else None
        done.faults = {x.subject: x.reason for x in done.cell.probes if x.verdict.is_fault} if done.cell else {}
        return done

    return check_server
