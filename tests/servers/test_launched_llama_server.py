"""A llama-server that the harness starts, and its parser on a puppet's scripts."""

import shutil

import psutil
import pytest

from harness.support.errors import HarnessError
from tests.helpers import probes
from tests.planted.checkpoints import edit_json
from tests.programs import thorough
from tests.servers.tool_model import TEMPLATES

pytestmark = pytest.mark.needs("llama-server")
QUICK = {"backend": "llama-server", "skip": ["long-answers", "boundaries"]}


@pytest.fixture(autouse=True)
def leaves_no_process():
    yield
    left = [x for x in psutil.Process().children(recursive=True) if x.is_running() and x.name() == "llama-server"]
    assert not [x for x in left if "--ctx-size" in x.cmdline()]


def finding(cell, name):
    return next(x for x in cell.probes if x.subject == name)


def test_it_converts_the_reference_and_passes_with_speculative_decoding(run, chat_model):
    variant = {"backend": "llama-server", "convert": {"quantization": "Q8_0"}, "load": {"spec-type": "ngram-simple"}}
    (cell,) = run({"model": str(chat_model)}, {"x": variant}).cells
    assert (cell.verdict, cell.server, cell.file_type) == ("pass", "llama-server", "Q8_0"), cell.reason
    assert {probes(cell)[x] for x in ("weights", "long-answers", "boundaries")} == {"pass"}


@pytest.mark.thorough
def test_its_flags_reach_it(run, chat_model, ggufs):
    variant = QUICK | {"path": str(ggufs["F32"]), "load": {"repeat_penalty": 1.2}}
    (cell,) = run({"model": str(chat_model)}, {"x": variant}).cells
    assert (cell.verdict, "repetition penalty of 1.2" in cell.reason) == ("mismatch", True), cell.reason


@pytest.mark.parametrize(
    ("load", "said"),
    [({"no_such_flag": 1}, "refuses the `load` table.*--no-such-flag"), ({"host": "0.0.0.0"}, "sets 'host' itself")],
)
def test_a_flag_that_cannot_be_is_a_usage_error(run, chat_model, ggufs, load, said):
    with pytest.raises(HarnessError, match=said):
        run({"model": str(chat_model)}, {"x": QUICK | {"path": str(ggufs["F32"]), "load": load}})


def test_a_server_that_cannot_start_is_a_crash_with_its_log(run, chat_model, ggufs):
    variant = QUICK | {"path": str(ggufs["F32"]), "load": {"lora": "/no/such.gguf"}}
    (cell,) = run({"model": str(chat_model)}, {"x": variant}).cells
    assert (cell.verdict, "such.gguf" in cell.reason + cell.details) == ("crash", True), cell.reason


@pytest.mark.parametrize(
    ("style", "faults"),
    [
        ("json", ["a small number", "two calls"]),
        thorough("xml", ["a small number", "two calls", "a value that starts with spaces", "a nullable text"]),
    ],
)
def test_the_puppet_finds_the_faults_of_its_parser(run, tool_models, style, faults):
    model, file = tool_models(style)
    (cell,) = run({"model": str(model)}, {"x": QUICK | {"path": str(file)}}).cells
    parser = finding(cell, "parser")
    assert (cell.verdict, probes(cell)["tool-calls"]) == ("mismatch", "pass"), cell.reason
    assert [name for name in faults if f"With {name}, " not in parser.where] == [], (
        parser.reason,
        parser.where,
        cell.reason,
    )
    assert not any(f"With {name}, " in parser.where for name in ("one call", "reasoning", "a plain answer"))


@pytest.mark.thorough
def test_a_puppet_tests_the_parser_of_a_model_that_never_reasons(run, chat_model, tmp_path):
    """Its sound twin: the template writes reasoning and no tools, and llama-server parses that rightly."""
    model = shutil.copytree(chat_model, tmp_path / "model")
    template = (TEMPLATES / "json.jinja").read_text().replace("if tools or", "if").replace("if tools", "if false")
    edit_json(model / "tokenizer_config.json", lambda config: config.update(chat_template=template))
    (cell,) = run({"model": str(model)}, {"x": QUICK}).cells
    assert (cell.verdict, probes(cell)["parser"]) == ("pass", "pass"), (cell.reason, cell.where)
