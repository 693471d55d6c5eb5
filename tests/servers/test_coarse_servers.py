"""A quantized llama-server, with its file at hand and out of reach. Each wrong one has a sound twin."""

import contextlib
import os
import shutil
import subprocess

import pytest

from harness.report.model import load_report
from harness.support.files import read_json
from tests.helpers import artifact_of, probes, write_case
from tests.models import MIXTURE
from tests.planted.artifacts import edited_gguf
from tests.planted.checkpoints import edited_checkpoint, with_a_real_tokenizer, with_adapter
from tests.planted.one_item import edited_template
from tests.planted.ruined import noise_in
from tests.programs import thorough
from tests.servers import running
from tests.servers.proxy import proxy

pytestmark = pytest.mark.needs("llama-server")


@pytest.fixture
def quantized(chat_model, script, tmp_path):
    def quantize(weights, kind="Q4_0"):
        model = edited_checkpoint(chat_model, tmp_path / "changed", weights=weights)
        script(running.CONVERT, model, "--outtype", "f32", "--outfile", whole := tmp_path / "changed.gguf")
        line = [running.LLAMA_CPP / "llama-quantize", whole, file := tmp_path / f"changed-{kind}.gguf", kind]
        subprocess.run(line, check=True, capture_output=True)
        return file

    return quantize


@contextlib.contextmanager
def out_of_reach(file, folder, *flags, name=None):
    """The server keeps the file that it has mapped."""
    shutil.copyfile(file, copy := folder / f"served-{name or file.name}")
    with running.llama_server(copy, *flags) as url:
        copy.unlink()
        yield url


@pytest.mark.thorough
def test_the_file_that_it_names_is_checked_like_any_other(check, ggufs, quantized):
    with running.llama_server(ggufs["Q4_0"]) as url:
        sound = check(url)
    with running.llama_server(quantized(noise_in("q_proj"))) as url:
        noisy = check(url)
    with running.llama_server(ggufs["Q4_0"], "--rope-scaling", "linear", "--rope-scale", "2") as url:
        scaled = check(url)
    assert (sound.returncode, probes(sound.cell)["weights"], "which is on this host" in sound.stdout) == (
        0,
        "pass",
        True,
    )
    assert (noisy.returncode, "q_proj" in noisy.faults["weights"]) == (1, True)
    assert (scaled.returncode, "weights" in scaled.faults, "prompts" in scaled.faults) == (1, False, True)


def test_out_of_reach_a_plain_quantization_passes_and_a_fine_tune_never_does(check, ggufs, quantized, tmp_path):
    with out_of_reach(ggufs["Q4_0"], tmp_path) as url:
        sound = check(url)
    with out_of_reach(quantized(with_adapter(0.03)), tmp_path) as url:
        other = check(url, "--max-kl", "9")  # seeded weights make it ruined as well
    assert (sound.returncode, "when it is stored as Q4_0" in sound.stdout) == (0, True), sound.stdout
    assert (other.returncode, "wide enough to pass a fine-tune" in other.stdout) == (3, True), other.stdout


@pytest.mark.thorough
def test_with_no_type_named_it_cannot_tell_until_that_is_accepted(check, ggufs, tmp_path):
    with out_of_reach(ggufs["Q4_0"], tmp_path, name="model.gguf") as url:
        done, accepted = check(url), check(url, "--accept", "served-weights")
    assert (done.returncode, done.stdout.split()[:2], probes(done.cell)["signature"]) == (3, ["CANNOT", "TELL"], "pass")
    assert "Give --weights" in done.stdout and "To go on without: --accept served-weights" in done.stdout
    assert (accepted.returncode, "Not examined, and accepted: the served weights" in accepted.stdout) == (0, True)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--rope-scaling linear --rope-scale 2", "positions halved"),
        thorough("--rope-freq-base 1000", "base divided by 10"),
        ("", "served weights"),
    ],
)
def test_out_of_reach_a_wrong_rope_is_known_by_its_signature(run, quantized, tmp_path, flags, named):
    def softer_attention(
        tensors,
    ):  # as a trained model's is; the chat model's is so sharp that a fault leaves only noise
        for name in (name for name in tensors if "q_proj" in name):
            tensors[name] *= 0.5

    with out_of_reach(quantized(softer_attention), tmp_path, *flags.split(), name="model.gguf") as url:
        report = run({"model": str(tmp_path / "changed")}, {"x": {"url": url, "limits": {"mean_kl": 9}}})
    assert (report.exit_status, named in report.cells[0].reason) == (1 if flags else 3, True), report.cells[0].reason


def test_a_named_path_is_opened_only_as_a_model_on_this_host(check, ggufs, tmp_path, monkeypatch):
    def naming(path):
        def change(exchange):
            status, text = exchange.forward()
            return status, text.replace(str(ggufs["F32"]), str(path))

        return change

    os.mkfifo(pipe := tmp_path / "pipe.gguf")  # opening it would never end
    (secret := tmp_path / "secret.gguf").write_text("a secret of this host")
    with running.llama_server(ggufs["F32"]) as url:
        for path in (pipe, secret, ggufs["Q8_0"]):
            with proxy(url, naming(path)) as front:
                done = check(front)
            assert (done.returncode, "weights" in probes(done.cell), "secret" in done.stdout) == (0, False, False), (
                done.stdout
            )
        monkeypatch.setattr("harness.instances.server.driver._is_this_hosts", lambda _: False)
        assert "weights" not in probes(check(url).cell)


@pytest.mark.thorough
def test_a_mixture_with_one_expert_zeroed(run, pool, settings, tmp_path):
    seeded, _ = pool.wait(
        artifact_of(
            {"architecture": MIXTURE | {"num_experts": 16, "vocab_size": 49152}},
            {"backend": "transformers"},
            pool,
            settings,
        )
    )
    model = {"model": str(with_a_real_tokenizer(seeded, tmp_path / "model"))}
    variant = {"backend": "llama.cpp", "convert": {"quantization": "Q8_0"}}
    sound = pool.wait(artifact_of(model, variant, pool, settings))[1] / "model.gguf"
    wrong = edited_gguf(sound, tmp_path / "wrong.gguf", tensors=lambda x: x["blk.1.ffn_down_exps.weight"][3].fill(0))
    reports = []
    for server in (running.llama_server(sound), running.llama_server(wrong), out_of_reach(wrong, tmp_path)):
        with server as url:
            variant = {"url": url, "accept": "stopping", "skip": running.SLOWEST}  # it never ends an answer
            reports.append(run(model, {"x": variant}))
    assert [report.exit_status for report in reports] == [0, 1, 3], [report.cells[0].reason for report in reports]
    assert ("expert 3" in reports[1].cells[0].reason, "one expert zeroed" in reports[2].cells[0].reason) == (True, True)


@pytest.mark.thorough
def test_a_declared_cache_does_not_excuse_weights_of_noise(run, chat_model, ggufs, quantized, tmp_path):
    variant, cells = {"xfail": {"verdict": "drift", "reason": "Its cache is quantized."}, "skip": running.SLOWEST}, []
    for file in (ggufs["F32"], quantized(noise_in("_proj"), "F32")):
        with out_of_reach(file, tmp_path, *["-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0"]) as url:
            cells += run({"model": str(chat_model)}, {"x": variant | {"url": url}}).cells
    assert [(cell.verdict, cell.failed) for cell in cells] == [("xfail", False), ("drift", True)], cells[0].reason
    assert "that is more than the known fault: mean KL is" in cells[1].reason


@pytest.mark.thorough
def test_a_wrong_setting_in_the_given_file_is_not_cleared_by_its_limit(check, ggufs, tmp_path):
    wrong = edited_gguf(ggufs["Q4_0"], tmp_path / "wrong.gguf", metadata={"llama.rope.freq_base": 10_100.0})
    results = []
    for file in (wrong, ggufs["Q4_0"]):
        with running.llama_server(file) as url:
            results.append(check(url, "--weights", file))
    assert ([done.returncode for done in results], list(results[0].faults)) == ([1, 0], ["settings"])


@pytest.mark.thorough
def test_a_case_whose_reference_is_gone(call, chat_model, ggufs, quantized, tmp_path):
    shutil.copytree(chat_model, tmp_path / "model")
    with running.llama_server(quantized(with_adapter(0.03))) as last, out_of_reach(ggufs["F32"], tmp_path) as sound:
        variants = {
            "file": {"backend": "llama.cpp", "path": str(ggufs["Q4_0"])},
            "last": {"url": last, "limits": {"mean_kl": 9}, "skip": running.SLOWEST},
            "sound": {"url": sound, "skip": running.SLOWEST},
        }
        write_case(tmp_path, "x", reference={"model": "../model"}, variants=variants)
        assert call("record", "x").returncode == 0
        shutil.rmtree(tmp_path / "model")
        done = call("run", "x")
        cells = load_report(tmp_path / "reports/latest").cells
        assert (done.returncode, [cell.verdict for cell in cells]) == (3, ["pass", "inconclusive", "pass"]), done.stdout
        assert call("run", "x", "--variants", "sound").returncode == 0


def test_a_template_that_keeps_only_the_last_messages(check, ggufs, chat_model, tmp_path):
    template = read_json(chat_model / "tokenizer_config.json")["chat_template"]
    (tmp_path / "t.jinja").write_text(edited_template(template, ("in messages %}", "in messages[-8:] %}")))
    with running.llama_server(ggufs["F32"], "--chat-template-file", tmp_path / "t.jinja") as url:
        assert "another chat template" in check(url).faults["template"]
