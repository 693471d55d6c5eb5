"""`pytest cases/ --ranks N`: one test a cell.

pytest loads this in every project that has the harness installed, so it imports little until
it has found a case file.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.case.options import Settings
from harness.support.errors import HarnessError
from harness.support.platforms import require_linux
from harness.support.spelling import one_line

if TYPE_CHECKING:
    from harness.case.case import Case
    from harness.core.cell import Cell
    from harness.pytest_session import Session

_SESSION = pytest.StashKey["Session"]()
_SHARES = pytest.StashKey[list[dict[str, Any]]]()  # of xdist's processes
_SUMMARY = pytest.StashKey[list[str]]()
_TABLES = [
    re.compile(rb"""^[\s\xef\xbb\xbf]*\[?\s*["']?%b["']?\s*[.\]=]""" % name, re.M)
    for name in (b"reference", b"variants")
]
_KEYS = [re.compile(rb"""(?<![\w-])(%b)["']?\s*=""" % name) for name in (b"backend", b"model|model_type")]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("harness", "model regression cases")
    for name, default, how in Settings.declared():
        form = {"action": "store_true"} if how.parse is bool else {"type": how.parse, "metavar": how.metavar}
        if how.repeated:
            form, default = form | {"action": "append"}, []
        if how.pytest_flag:
            group.addoption(how.pytest_flag, dest=f"harness_{name}", default=default, help=how.help, **form)
    full_size = "Run large cases at full size, not as miniatures."
    group.addoption("--full-size", dest="harness_full_size", action="store_true", help=full_size)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> "CaseCollector | None":
    """Takes a TOML file with both of a case's tables. One will do in a folder called `cases`, or beside
    both of a case's keys, so that a case with a mistyped table is an error, and not silently left out."""
    if file_path.suffix != ".toml":
        return None
    content = file_path.read_bytes().replace(b"\0", b"")
    tables = sum(bool(table.search(content)) for table in _TABLES)
    keys = sum(bool(key.search(content)) for key in _KEYS)
    if tables and keys and (tables + keys > 2 or file_path.parent.name == "cases"):
        return CaseCollector.from_parent(parent, path=file_path)
    return None


class CaseCollector(pytest.File):
    def collect(self) -> Iterator["CellItem"]:
        try:
            require_linux()
            case, cells = _session(self.config).collect(self.path)
        except HarnessError as error:
            raise self.CollectError(str(error)) from None
        for cell in cells:
            name = f"{case.name}[{cell.id}]".replace("\n", "\\n")
            yield CellItem.from_parent(self, name=name, case=case, cell=cell)


class CellItem(pytest.Item):
    def __init__(self, *, case: "Case", cell: "Cell", **arguments: Any) -> None:
        super().__init__(**arguments)
        self.case, self.cell = case, cell

    def runtest(self) -> None:
        everything = [(item.case, item.cell) for item in self.session.items if isinstance(item, CellItem)]
        # Under xdist every process holds every item, and runs only some.
        selected = [(self.case, self.cell)] if hasattr(self.config, "workerinput") else everything
        _session(self.config).test(self.case, self.cell, selected, everything)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if share := getattr(node, "workeroutput", {}).get("harness"):
        node.config.stash.setdefault(_SHARES, []).append(share)


def pytest_sessionfinish(session: pytest.Session) -> None:
    config, status = session.config, 0
    if _SESSION in config.stash:
        status = (own := config.stash[_SESSION]).finish()
        config.stash[_SUMMARY] = own.summary
        getattr(config, "workeroutput", {})["harness"] = own.share
    elif _SHARES in config.stash:
        from harness.pytest_session import joined

        report = joined(config.stash[_SHARES])
        status, config.stash[_SUMMARY] = report.exit_status, [one_line(f"Incomplete: {x}") for x in report.incomplete]
    if session.exitstatus == pytest.ExitCode.OK and not hasattr(config, "workerinput"):
        session.exitstatus = status


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    for line in config.stash.get(_SUMMARY, []):
        terminalreporter.write_line(line)


def _session(config: pytest.Config) -> "Session":
    if _SESSION not in config.stash:
        from harness.pytest_session import Session

        config.stash[_SESSION] = Session(config)
    return config.stash[_SESSION]
