import pytest

from harness.report.model import load_report
from tests.helpers import made_once
from tests.servers import running
from tests.servers.tool_model import WRITE_TOOL_MODEL


@pytest.fixture(scope="session")
def sound(ggufs):
    with running.llama_server(ggufs["F32"]) as url:
        yield url


@pytest.fixture(scope="session")
def tool_models(chat_model, script):
    """For a style of tool call: a model that calls tools in it, and its GGUF file."""

    def make(folder, style):
        script(WRITE_TOOL_MODEL, chat_model, folder / "model", style)
        script(running.CONVERT, folder / "model", "--outtype", "f32", "--outfile", folder / "F32.gguf")

    def made(style):
        folder = made_once(f"tools-{style}", lambda folder: make(folder, style))
        return folder / "model", folder / "F32.gguf"

    return made


@pytest.fixture
def check(call, chat_model, tmp_path):
    """Gives the finished command, with its one cell. The slowest probes are left out, unless `whole` is given."""

    def check_server(url, *flags, model=chat_model, whole=False):
        done = call("check", model, url, *flags, *(() if whole else running.QUICKLY))
        done.cell = load_report(tmp_path / "reports/latest").cells[0] if done.returncode != 2 else None
        done.faults = {x.subject: x.reason for x in done.cell.probes if x.verdict.is_fault} if done.cell else {}
        return done

    return check_server
