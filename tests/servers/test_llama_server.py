"""A real llama-server, set up rightly and wrongly."""

import json
import shutil

import pytest

from harness.report.model import load_report
from tests.helpers import probes, unexamined, write_case
from tests.servers import running
from tests.servers.chat_model import WRITE_CHAT_MODEL

pytestmark = pytest.mark.needs("llama-server")


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_a_sound_server_passes_whole_in_few_requests(check, ggufs, kind):
    with running.llama_server(ggufs[kind]) as url:
        done = check(f"{url}/v1", "--strict", whole=True)
    assert (done.returncode, set(probes(done.cell).values())) == (0, {"pass"}), done.stdout
    assert (done.cell.server, done.cell.file_type, done.cell.requests < 500) == ("llama-server", kind, True)
    assert done.stdout.split()[0] == "PASS" and "int8" not in done.stdout


@pytest.mark.parametrize(
    ("flags", "probe", "cause", "advice"),
    [
        ("--no-jinja --chat-template chatml", "template", "drops the default system prompt", "--chat-template"),
        ("--override-kv tokenizer.ggml.add_bos_token=bool:true", "tokens", "a BOS token before", "add_bos_token"),
        ("--override-kv tokenizer.ggml.pre=str:default", "tokens", "another tokenizer", "--override-kv"),
        ("--ignore-eos", "stopping", "the EOS token", "--ignore-eos"),
        ("--repeat-penalty 1.1", "sampling", "repetition penalty of 1.1", "--repeat-penalty"),
    ],
)
def test_each_fault_is_named_with_its_fix(check, ggufs, flags, probe, cause, advice):
    with running.llama_server(ggufs["F32"], *flags.split()) as url:
        done = check(url)
    assert (done.returncode, cause in done.faults.get(probe, ""), advice in done.stdout) == (1, True, True), done.stdout
    assert done.cell.link == "request"
    others = done.faults.keys() - {probe, "template", "chat", "random", "long", "greedy"}
    assert not others, done.stdout


def test_a_doubled_start_token(check, ggufs, chat_model, tmp_path):
    template = json.loads((chat_model / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "t.jinja").write_text("{{ bos_token }}" + template)
    with running.llama_server(ggufs["F32"], "--chat-template-file", tmp_path / "t.jinja") as url:
        assert check(url).faults == {"template": "llama-server doubles the BOS token of a conversation"}


def test_a_4_bit_server_is_held_to_the_file_that_is_given(check, ggufs):
    with running.llama_server(ggufs["Q4_0"]) as url:
        held, other = check(url, "--weights", ggufs["Q4_0"]), check(url, "--weights", ggufs["Q8_0"])
    assert (held.returncode, probes(held.cell)["weights"], unexamined(held.cell)) == (0, "pass", {}), held.stdout
    assert "serves another file" in other.faults["file"] and "prompts" in other.faults


@pytest.mark.thorough
def test_another_model_fails_and_so_does_its_file(call, sound, ggufs, script, tmp_path):
    script(WRITE_CHAT_MODEL, other := tmp_path / "other", 1)
    links = []
    for flags in ([], ["--weights", ggufs["F32"]]):
        done = call("check", other, sound, *flags)
        (cell,) = load_report(tmp_path / "reports/latest").cells
        links.append((done.returncode, cell.link, "attention" in done.stdout and not flags))
    assert links == [(1, "weights", False)] * 2


def test_a_case_runs_on_its_golden_alone_and_under_pytest(call, command, sound, chat_model, tmp_path):
    shutil.copytree(chat_model, tmp_path / "model")
    write_case(tmp_path, "served", reference={"model": "../model"}, variants={"live": {"url": sound}})
    assert call("record", "served").returncode == 0
    shutil.rmtree(tmp_path / "model")
    done = command("cases", "--frozen", "--harness-strict", "-v", module="pytest")
    assert (done.returncode, "served[live-served-1] PASSED" in done.stdout) == (0, True), done.stdout


@pytest.mark.thorough
def test_a_golden_that_was_recorded_for_no_server_is_kept_and_says_what_it_lacks(call, sound, chat_model, tmp_path):
    reference = {"model": str(chat_model)}
    write_case(tmp_path, "x", reference=reference, variants={"x": {"backend": "transformers"}})
    assert call("record", "x").returncode == 0
    before = (tmp_path / "goldens/x.safetensors").read_bytes()
    write_case(tmp_path, "x", reference=reference, variants={"live": {"url": sound}})
    frozen, free = call("run", "x", "--frozen"), call("run", "x", "--strict")
    assert (frozen.returncode, "Not examined: the tokenizer, the chat template" in frozen.stdout) == (3, True)
    assert (free.returncode, (tmp_path / "goldens/x.safetensors").read_bytes() == before) == (0, True), free.stdout


@pytest.mark.thorough
def test_compare_and_explain_take_a_url(call, sound, ggufs, chat_model):
    with running.llama_server(ggufs["F32"], "--repeat-penalty", "1.3") as faulty:
        compared, explained = call("compare", chat_model, sound, faulty), call("explain", chat_model, faulty)
    rows = [line for line in compared.stdout.splitlines() if line.startswith("  127.0.0.1")]
    assert (compared.returncode, "pass" in rows[0], "FAIL" in rows[1], " ms" in "".join(rows)) == (1, True, True, True)
    assert (explained.returncode, "repetition penalty of 1.3" in explained.stdout) == (1, True)


def test_the_key_is_sent_and_never_kept(command, ggufs, chat_model, tmp_path):
    key = "sk-a-secret-of-some-length"
    with running.llama_server(ggufs["F32"], "--api-key", key) as url:
        runs = [command("check", chat_model, url, env={"HARNESS_API_KEY": x}) for x in ("", f"{key}x", key)]
    assert [done.returncode for done in runs] == [2, 2, 0]
    assert "wants a key in HARNESS_API_KEY" in runs[0].stderr and "refuses the key" in runs[1].stderr
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert key not in "".join(done.stdout + done.stderr for done in runs) and key.encode() not in written


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (("--override-kv", "tokenizer.ggml.eot_token_id=int:4521"), 1, 'ends an answer at " Germany"'),
        (("--n-predict", "64"), 1, "cuts each answer at 64 tokens"),
        (("--n-predict", "4096"), 0, "answers of over 4,096 tokens"),
    ],
)
def test_endings_that_no_short_answer_comes_to(check, ggufs, flags, status, said):
    with running.llama_server(ggufs["F32"], *flags) as url:
        done = check(url)
    assert (done.returncode, said in " ".join(done.stdout.split())) == (status, True), done.stdout
