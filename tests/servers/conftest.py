import pytest

from harness.report.model import load_report
from tests.servers import running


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
