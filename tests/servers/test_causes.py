"""A cause on a real llama-server is named only where the reference with that fault gives its numbers."""

import json

import pytest

from harness.report.model import load_report
from tests.planted.artifacts import edited_gguf
from tests.programs import thorough
from tests.reference.test_half_precision_adapters import SAVE, write_lora_gguf
from tests.servers import running
from tests.servers.proxy import only_openai, proxy

pytestmark = pytest.mark.needs("llama-server")

ONLY_OPENAI = only_openai("/v1/completions", "/v1/chat/completions")
SHORT = ("--max-new-tokens", 8, "--long-cap", 128)


def facts(cell):
    return [line for line in cell.causes if line.startswith("Cause")]


@pytest.mark.parametrize(
    ("flags", "cause", "advice"),
    [
        ("--rope-freq-base 3700", "has a RoPE base of 3,700, and the reference one of 10,000", "--rope"),
        thorough("--rope-scaling linear --rope-scale 1.5", "divides its positions by 1.5,", "--rope"),
        thorough("--rope-scaling yarn --rope-scale 4", "by YaRN, with a factor of 4", "--rope"),
        thorough(
            "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.01", "an epsilon of 0.01", "--override-kv"
        ),
        ("-fa on -ctk q4_0 -ctv q4_0", "keeps its KV cache in Q4_0", "--cache-type-k"),
    ],
)
def test_a_flag_that_changes_the_numbers(check, ggufs, flags, cause, advice):
    with running.llama_server(ggufs["F32"], *flags.split()) as url:
        done = check(url, *SHORT)
    assert [cause in line for line in facts(done.cell)] == [True], done.stdout
    assert f"To do (a suggestion): Start llama-server without {advice}" in done.stdout.replace("its --", "--")


def test_other_weights_get_no_cause_and_a_list_of_what_was_ruled_out(check, ggufs, tmp_path):
    def tune(tensors):
        tensors["blk.0.ffn_down.weight"][:, ::2] *= 1.1

    file = edited_gguf(ggufs["F32"], tmp_path / "older.gguf", tensors=tune)
    with running.llama_server(file) as url:
        file.unlink()  # as on another host
        done = check(url, *SHORT)
    assert (done.returncode, facts(done.cell), "--cache-type" in done.stdout) == (1, [], False), done.stdout
    assert "Ruled out: another RoPE base or scale; another epsilon in its norms; a quantized KV" in " ".join(
        done.stdout.split()
    )
    assert "points to the weights" in done.stdout


@pytest.mark.thorough
def test_an_adapter_that_is_switched_off(call, chat_model, script, tmp_path):
    script(SAVE, chat_model, saved := tmp_path / "saved", 0.03, "v_proj", "o_proj")
    script(running.CONVERT, saved / "base", "--outtype", "f32", "--outfile", base := tmp_path / "base.gguf")
    lora = write_lora_gguf(saved / "adapter", tmp_path / "adapter.gguf")
    with running.llama_server(base, "--lora-scaled", f"{lora}:0") as url:
        done = call("check", saved / "adapter", url, *SHORT)
        with proxy(url, ONLY_OPENAI) as hidden:
            remote = call("check", saved / "adapter", hidden, *SHORT, "--dtypes", "float16")
    for said in (done.stdout, remote.stdout):
        assert "with the adapter switched off" in said and "--cache-type" not in said, said


@pytest.mark.thorough
def test_a_doubled_bos_token_where_no_ids_are_shown(call, chat_model, ggufs, tmp_path):
    template = json.loads((chat_model / "tokenizer_config.json").read_text())["chat_template"]
    causes = []
    for start in ("{{ bos_token }}", "{{ eos_token }}"):
        (tmp_path / "t.jinja").write_text(start + template)
        server = running.llama_server(ggufs["F32"], "--chat-template-file", tmp_path / "t.jinja")
        with server as url, proxy(url, ONLY_OPENAI) as hidden:
            assert call("check", chat_model, hidden, *SHORT).returncode == 1
        causes.append(facts(load_report(tmp_path / "reports/latest").cells[0]))
    assert [["doubles the BOS token" in line for line in each] for each in causes] == [[True], []]
