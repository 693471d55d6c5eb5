"""A check leaves a server's models as it found them, and keeps the key out of all that it writes."""

import html
import itertools
import json
from urllib.parse import quote

import psutil
import pytest

from harness import registry
from harness.core.inputs import Conversation
from harness.instances.server.connecting import connect
from harness.instances.server.connection import Connection, Refused, ServerFault
from harness.instances.server.dialect import CHAT, COMPLETIONS
from harness.support.urls import KEY_VARIABLE
from tests.helpers import eventually, probes
from tests.servers import running
from tests.servers.proxy import proxy

ONE_THREAD = "\nPARAMETER num_thread 1"
WHOLE_CONTEXT = "\nPARAMETER num_ctx 8192"
INFERENCE = ("/api/generate", "/api/chat", CHAT, COMPLETIONS)


def connected(url, model, **options):
    return connect(Connection(url, 60), model, registry.DIALECTS, **options)


class OllamaClient:
    """Another user of the server."""

    def __init__(self, url):
        self.url, self._connection = url, Connection(url, 60)

    def load(self, model, keep_alive=-1, **options):
        self._connection.post("/api/generate", {"model": model, "keep_alive": keep_alive, "options": options})

    def unload_all(self):
        for entry in self.loaded():
            self.load(entry["name"], keep_alive=0)
        assert eventually(lambda: not self.loaded())

    def loaded(self):
        """/api/ps, with the year for the expiry, which each request moves on."""
        return [x | {"expires_at": x["expires_at"][:4]} for x in self._connection.get("/api/ps")["models"]]

    def state(self):
        """A reload with the same context shows only in the runner's process."""
        port = self.url.removeprefix("http://")
        (server,) = [x for x in psutil.Process().children() if _environment(x).get("OLLAMA_HOST") == port]
        return self.loaded(), [x.pid for x in server.children() if "--model" in x.cmdline()]


def _environment(process):
    return process.environ() if process.name() == "ollama" else {}


@pytest.fixture(scope="module")
def ollama_server(ggufs, tmp_path_factory):
    plain = f"FROM {ggufs['F32']}{ONE_THREAD}"
    modelfiles = {"plain": plain, "long": plain + WHOLE_CONTEXT, "other": f"FROM {ggufs['Q8_0']}{ONE_THREAD}"}
    modelfiles["short"] = f"{plain}\nPARAMETER num_ctx 512"
    with running.ollama(tmp_path_factory.mktemp("ollama"), modelfiles, OLLAMA_MAX_LOADED_MODELS="1") as url:
        yield OllamaClient(url)


@pytest.fixture
def ollama(ollama_server):
    ollama_server.unload_all()
    return ollama_server


@pytest.mark.needs("llama-server", "ollama")
class TestOllama:
    def test_a_model_that_a_client_pinned_is_checked_as_it_is_loaded(self, check, ollama):
        ollama.load("long", num_ctx=1024)
        before = ollama.state()
        done = check(ollama.url, "--served-model", "long")
        assert (ollama.state(), before[0][0]["context_length"], len(before[1])) == (before, 1024, 1)
        assert [probes(done.cell)[x] for x in ("prompts", "streaming")] == ["pass", "pass"], done.stdout
        # The Modelfile has the model's whole length, so the client's short context is no fault of it.
        assert probes(done.cell)["truncation"] == "pass"

    def test_a_short_context_in_the_modelfile_fails_although_the_runner_has_a_long_one(self, check, ollama):
        ollama.load("long")
        before = ollama.state()
        done = check(ollama.url, "--served-model", "short")
        assert ("cuts a prompt at 512 tokens" in done.faults["truncation"], ollama.state()) == (True, before)

    def test_another_loaded_model_stops_it_unless_that_is_allowed(self, check, ollama):
        ollama.load("other")
        before, paths = ollama.state(), []
        with proxy(ollama.url, lambda exchange: paths.append(exchange.path) or exchange.forward()) as url:
            done = check(url, "--served-model", "plain")
        assert (done.returncode, ollama.state(), set(paths) & set(INFERENCE)) == (2, before, set())
        assert '"other:latest" loaded' in done.stderr and "--allow-reload" in done.stderr
        connected(ollama.url, "plain", allow_reload=True)
        assert [x["name"] for x in ollama.loaded()] == ["plain:latest"]

    def test_an_idle_server_loads_the_model_once_with_its_own_options(self, check, ollama):
        sent, runners = [], set()

        def handle(exchange):
            sent.append(exchange)
            runners.update(ollama.state()[1] if exchange.path in (CHAT, COMPLETIONS) else ())
            return exchange.forward()

        connected(ollama.url, "plain")
        assert not ollama.loaded()
        with proxy(ollama.url, handle) as url:
            done = check(url, "--served-model", "plain")
        assert (probes(done.cell)["prompts"], runners) == ("pass", set(ollama.state()[1])), done.stdout
        assert not any(word in str(exchange.body) for exchange in sent for word in ("num_ctx", "keep_alive"))

    @pytest.mark.parametrize(
        ("loaded", "options", "asked"),
        [
            ("plain", {"num_ctx": 1024}, "plain"),
            ("plain", {}, "long"),  # they share their weights, and so a runner
            ("long", {}, "plain"),
            ("long", {}, "long"),
        ],
    )
    def test_no_route_reloads_it_or_shortens_its_stay(self, ollama, loaded, options, asked):
        ollama.load(loaded, keep_alive="20000h", **options)
        before, messages = ollama.state(), [{"role": "user", "content": "Hi"}]
        dialect = connected(ollama.url, asked)
        dialect.chat(messages, 1)
        dialect.render(Conversation(messages))
        for request, streamed in itertools.product(("Hi", Conversation(messages)), (False, True)):
            assert dialect.reply(request, 2, streamed=streamed).content
        assert ollama.state() == before

    def test_a_context_that_is_shown_cut_to_the_models_length_stops_it(self, ollama):
        ollama.load("plain", num_ctx=10_000)
        before = ollama.state()
        with pytest.raises(ServerFault, match="does not show the num_ctx.*allow_reload"):
            connected(ollama.url, "plain")
        assert ollama.state() == before

    @pytest.mark.parametrize(("model", "options"), [("plain", {"num_ctx": 512}), ("other", {})])
    def test_it_stops_when_a_client_loads_something_during_the_check(self, ollama, model, options):
        ollama.load("plain", num_ctx=1024)
        dialect = connected(ollama.url, "plain")
        ollama.load(model, **options)
        before = ollama.state()
        with pytest.raises(ServerFault, match="during the check.*allow_reload") as raised:
            dialect.complete("Hi", 1)
        assert (raised.value.verdict, ollama.state()) == ("skip", before)

    def test_a_reload_for_an_option_that_is_not_shown_keeps_the_pin_and_stops_a_slow_model(self, ollama):
        def slow_to_load(exchange):
            if exchange.path in INFERENCE:
                return exchange.edited(lambda reply: reply.update(load_duration=9 * 10**9))
            return exchange.forward()

        ollama.load("plain", num_ctx=1024, num_batch=64)
        (before,) = ollama.loaded()
        with proxy(ollama.url, slow_to_load) as url, pytest.raises(ServerFault, match="probably reloaded"):
            connected(url, "plain")
        assert [(x["context_length"], x["expires_at"]) for x in ollama.loaded()] == [(1024, before["expires_at"])]

    @pytest.mark.parametrize("hidden", ["/api/ps", "/api/"])
    def test_a_gateway_that_hides_what_is_loaded_stops_it(self, ollama, hidden):
        with proxy(ollama.url, lambda x: (404, "{}") if x.path.startswith(hidden) else x.forward()) as url:
            with pytest.raises(ServerFault, match="allow_reload"):
                connected(url, "plain")
            assert not ollama.loaded()
            assert connected(url, "plain", allow_reload=True).complete("Hi", 1).generated == 1


@pytest.mark.needs("llama-server")
class TestRouter:
    @pytest.fixture
    def router(self, ggufs, tmp_path):
        port, folder = running.free_port(), tmp_path / "models"
        folder.mkdir()
        for name in ("F32", "Q8_0"):
            (folder / f"{name}.gguf").symlink_to(ggufs[name])
        line = [running.LLAMA_CPP / "llama-server", "--models-dir", folder, "--models-max", 1, "--port", port, "-t", 1]
        with running.serving(line, port, {"LLAMA_CACHE": str(tmp_path / "cache")}) as url:
            yield url

    def load(self, url, model):
        Connection(url, 60).get(f"/props?model={model}")

    def loaded(self, url):
        return [x["id"] for x in Connection(url, 60).get("/v1/models")["data"] if x["status"]["value"] != "unloaded"]

    def test_another_loaded_model_stops_it_unless_that_is_allowed(self, check, router):
        self.load(router, "Q8_0")
        done = check(router, "--served-model", "F32")
        assert (done.returncode, self.loaded(router)) == (2, ["Q8_0"])
        assert '"Q8_0" loaded' in done.stderr and "--allow-reload" in done.stderr
        allowed = check(router, "--served-model", "F32", "--allow-reload")
        assert (allowed.returncode, self.loaded(router)) == (0, ["F32"]), allowed.stdout + allowed.stderr

    def test_an_idle_router_loads_the_model(self, check, router):
        done = check(router, "--served-model", "F32")
        assert (done.returncode, self.loaded(router)) == (0, ["F32"]), done.stdout + done.stderr

    def test_it_stops_when_a_client_evicts_the_model_during_the_check(self, router):
        dialect = connected(router, "F32")
        self.load(router, "Q8_0")
        messages = [{"role": "user", "content": "Hi"}]
        for ask in (
            lambda: dialect.complete("Hi", 1),
            lambda: dialect.chat(messages, 1),
            lambda: dialect.reply("Hi", 1, streamed=True).content,
            lambda: dialect.tokenize("Hi"),
            lambda: dialect.render(Conversation(messages)),
        ):
            with pytest.raises(ServerFault, match="during the check.*allow_reload"):
                ask()
        assert self.loaded(router) == ["Q8_0"]


def test_a_sleeping_vllm_gets_no_request(check):
    answers = {
        "/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]},
        "/version": {"version": "0.36.0"},
        "/is_sleeping": {"is_sleeping": True},
    }
    paths = []
    with proxy("", lambda x: paths.append(x.path) or (200, json.dumps(answers.get(x.path, {})))) as url:
        done = check(url)
    assert (done.returncode, "is asleep" in done.stderr, set(paths)) == (2, True, set(answers))


KEY = 'Zq7x/Wv9k+Jm3p="Rt5y\\Hn8c&'
KEY_PARTS = ("Zq7x", "Wv9k", "Jm3p", "Rt5y", "Hn8c")


def in_json(text):
    return json.dumps(text)[1:-1].replace("/", "\\/")


SPELLINGS = {
    "plain": str,
    "JSON": in_json,
    "JSON in JSON": lambda text: in_json(in_json(text)),
    "code points": lambda text: "".join(x if x.isalnum() else f"\\u{ord(x):04X}" for x in text),
    "URL": lambda text: quote(text, safe=""),
    "HTML": lambda text: html.escape(text).replace("/", "&#x2F;"),
}
ECHOES = {
    "answer": lambda key: (200, f'{{"{in_json(key)}": ["{in_json(key)}"]}}'),
    "error": lambda key: (500, f"no such key: {key}"),
    "refusal": lambda key: (400, f"no such key: {key}"),
    "not JSON": lambda key: (200, f"<p>{key}</p>"),
    "UTF-16": lambda key: (500, "\0".join(key)),
    "header": lambda key: (302, "", {"Location": f"/login?key={key}"}),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_an_echoed_key_is_hidden_however_it_is_spelled(echo):
    for name, spell in SPELLINGS.items():
        with proxy("", lambda _, spell=spell: ECHOES[echo](spell(KEY))) as url:
            try:
                said = str(Connection(url, 10, KEY).get("/v1/models"))
            except (ServerFault, Refused) as error:
                said = str(error)
        assert "(the key)" in said and not any(part in said for part in KEY_PARTS), (name, said)


def test_a_short_key_is_hidden_in_an_echoed_header_and_left_in_the_models_text():
    with proxy("", lambda _: (200, '["Bearer a\\/b", "a/b"]')) as url:
        assert Connection(url, 10, "a/b").get("/v1/models") == ["(the key)", "a/b"]


@pytest.mark.needs("llama-server")
def test_no_report_has_a_key_that_was_echoed_in_answers_and_across_a_streams_chunks(
    command, chat_model, sound, tmp_path
):
    def handle(exchange):
        if (exchange.body or {}).get("stream"):
            chunks = [{"choices": [{"text": KEY[at : at + 3]}]} for at in range(0, len(KEY), 3)]
            return 200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        status, text = exchange.forward()
        return status, text.replace('"build_info":"', f'"build_info":"{in_json(KEY)}')

    with proxy(sound, handle) as url:
        done = command("check", chat_model, url, env={KEY_VARIABLE: KEY})
    written = "".join(x.read_text(errors="replace") for x in (tmp_path / "reports").rglob("*") if x.is_file())
    assert "(the key)" in written and "Streamed" in done.stdout
    assert [part for part in KEY_PARTS if part in written + done.stdout + done.stderr] == []
