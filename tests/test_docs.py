"""The commands that the README and the manual show."""

import re
import shlex

import pytest
import typer

from harness.cli.commands import app
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)]
LINES = [shlex.split(line, comments=True) for block in BLOCKS for line in block.replace("\\\n", " ").splitlines()]
COMMANDS = [words[1:] for words in LINES if words[:1] == ["harness"]]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_each_command_parses(words):
    command = typer.main.get_command(app).commands[words[0]]
    assert command.make_context(words[0], words[1:]).args == []


@pytest.mark.slow
def test_those_that_need_no_download_and_no_file_of_the_readers_run(command):
    runnable = [words for words in COMMANDS if "tiny-llama" in words or words[0] == "report"]
    assert len(runnable) > 2
    assert [command(*words).returncode for words in runnable] == [0] * len(runnable)


def test_each_extra_exists_and_each_link_leads_somewhere():
    declared = (ROOT / "pyproject.toml").read_text()
    for page in PAGES:
        text = page.read_text()
        extras = {name for listed in re.findall(r'"\.\[([\w,-]+)\]"', text) for name in listed.split(",")}
        assert [name for name in extras if f"\n{name} = [" not in declared] == []
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (
                    page.name,
                    anchor,
                )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_section_stands_twice(page):
    headings = re.findall(r"^## .*", page.read_text(), re.M)
    assert sorted(headings) == sorted(set(headings))
