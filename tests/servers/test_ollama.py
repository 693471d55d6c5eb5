"""A real Ollama: as it comes, and once its advice is taken."""

import pytest

from harness import registry
from harness.checks.serving.served_weights import has_other_types
from harness.instances.server.connecting import connect
from harness.instances.server.connection import Connection
from tests.helpers import eventually, probes
from tests.servers import running
from tests.servers.proxy import proxy

pytestmark = pytest.mark.needs("llama-server", "ollama")
ONE_THREAD = "\nPARAMETER num_thread 1"  # two spin against each other beside another test


@pytest.mark.slow
def test_as_it_comes_it_fails_four_times_and_with_the_advice_taken_it_passes(check, chat_model, ggufs, tmp_path):
    with running.ollama(tmp_path / "home", {"chat": f"FROM {chat_model}{ONE_THREAD}"}) as url:
        comes = check(url)
    assert list(comes.faults) == ["tokens", "template", "sampling", "truncation", "tokenizer"], comes.stdout
    assert "It has 4 faults" in comes.stdout  # the file's tokenizer is the server's
    assert ("convert_hf_to_gguf.py" in comes.stdout, probes(comes.cell)["prompts"]) == (True, "skip")

    sent = []
    fixed = {
        kind.lower(): running.fixed_modelfile([comes.stdout], ggufs[kind]) + ONE_THREAD for kind in ("F32", "Q8_0")
    }
    with running.ollama(tmp_path / "home", fixed) as url:
        several = check(url)
        with proxy(url, lambda exchange: sent.append(exchange) or exchange.forward()) as watched:
            plain = check(watched, "--served-model", "f32", "--strict")
        Connection(url, 60).post("/api/generate", {"model": "f32", "keep_alive": 0})
        assert eventually(lambda: not Connection(url, 60).get("/api/ps")["models"])
        held = check(url, "--served-model", "q8_0", "--weights", ggufs["Q8_0"], "--strict")
    assert (several.returncode, "Choose with --served-model" in several.stderr) == (2, True)
    assert (plain.returncode, probes(plain.cell)["long"], held.returncode) == (0, "pass", 0), plain.stdout + held.stdout
    assert not any(word in str(exchange.body) for exchange in sent for word in ("num_ctx", "keep_alive"))


def test_types_that_an_older_release_cannot_name(ggufs, golden, tmp_path):
    """Before 0.30 it calls IQ tensors "unknown". The limit is then that of their bits, and not of the embedding's."""

    def handle(exchange):
        status, text = exchange.forward()
        return status, text.replace('"type":"Q4_0"', '"type":"unknown"')

    modelfiles = {"chat": f"FROM {ggufs['Q4_0']}{ONE_THREAD}"}
    with running.ollama(tmp_path / "home", modelfiles) as url, proxy(url, handle) as old:
        now, before = (connect(Connection(x, 60), None, registry.DIALECTS).describe(golden) for x in (url, old))
    assert ("unknown" in before.stored, before.precision.bits) == (True, pytest.approx(now.precision.bits))
    assert [has_other_types(set(before.stored), set(x)) for x in (now.stored, ["float32"])] == [False, True]
