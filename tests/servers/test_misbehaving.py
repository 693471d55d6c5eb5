"""Servers that speak only OpenAI's API, and ones that go wrong in ways that no flag brings about."""

import itertools
import json
import threading
import time

import pytest

from tests.helpers import probes, unexamined
from tests.servers import running
from tests.servers.proxy import only_openai, proxy

pytestmark = pytest.mark.needs("llama-server")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def without_logprobs(body):
    for key in ("logprobs", "top_logprobs"):
        body.pop(key, None)


def adding(**options):
    return lambda body: body.update(options)


@pytest.mark.parametrize("routes", [(CHAT, COMPLETIONS), (CHAT,)])
def test_any_other_server_is_taken_as_far_as_it_goes(check, sound, routes):
    with proxy(sound, only_openai(*routes)) as url:
        done = check(url)
    assert (done.returncode, done.cell.server, probes(done.cell)["chat"]) == (
        0 if COMPLETIONS in routes else 3,
        "the server",
        "pass",
    ), done.stdout
    assert ("the tokenizer" in unexamined(done.cell)) == (COMPLETIONS not in routes)
    assert "The limit assumes bfloat16" in done.stdout


def test_without_log_probabilities_its_text_is_judged_and_the_rest_is_not_examined(check, sound, ggufs):
    hiding = only_openai(CHAT, COMPLETIONS, change=without_logprobs)
    other = running.llama_server(ggufs["F32"], "--rope-freq-base", "50")
    with other as faulty, proxy(sound, hiding) as first, proxy(faulty, hiding) as second:
        right, wrong = check(first), check(second)
    assert (right.returncode, probes(right.cell)["greedy"]) == (3, "pass"), right.stdout
    assert unexamined(right.cell)["the numbers that it computes"] == "the server lists no log-probabilities"
    assert "greedy" in wrong.faults, wrong.stdout


@pytest.mark.parametrize(
    ("change", "probe", "cause"),
    [
        (adding(repeat_penalty=1.3), "sampling", "a repetition penalty"),
        (adding(temperature=2, top_k=5, min_p=0), "sampling", "does not take its likeliest token"),
        (adding(logit_bias=[[2, False]]), "stopping", "ignores the EOS token"),
        (adding(stop=[" the", " of", " and", " to", " in", " is", " it", " was"]), "stopping", "stops before"),
        (lambda body: body.update(max_tokens=min(body.get("max_tokens", 5), 5)), "stopping", "a limit of its own"),
        (
            lambda body: "prompt" in body and body.update(prompt=body["prompt"][-4000:]),
            "truncation",
            "cuts a long prompt",
        ),
        (
            lambda body: body.get("messages", []).insert(0, {"role": "system", "content": "Hi"}),
            "template",
            "another chat",
        ),
    ],
)
def test_what_a_gateway_adds_is_seen_in_the_answers(check, sound, change, probe, cause):
    with proxy(sound, only_openai(CHAT, COMPLETIONS, change=change)) as url:
        done = check(url)
    assert cause in done.faults.get(probe, ""), done.stdout


def shifted(reply, by=0.5):
    for step in reply.get("completion_probabilities", []):
        for listed in step["top_logprobs"][1:]:
            listed["logprob"] -= by


def test_a_cache_that_moves_the_numbers(check, sound):
    def handle(exchange):
        if exchange.path != "/completion":
            return exchange.forward()
        return exchange.edited(lambda reply: reply["timings"]["cache_n"] > 48 and shifted(reply))

    with proxy(sound, handle) as url:
        done = check(url)
    assert ("prefix cache" in done.faults["cache"], done.cell.link) == (True, "serving"), done.stdout


def test_requests_that_disturb_each_other_and_no_harmful_or_crowded_ones(check, sound):
    flying, seen, lock = [], [], threading.Lock()

    def handle(exchange):
        with lock:
            flying.append(exchange)
        time.sleep(0.02 * (exchange.body or {}).get("n_predict", 0) / 8)
        seen.append((exchange.path.partition("?")[0], crowd := len(flying), set(exchange.body or ())))
        answer = exchange.edited(shifted) if crowd > 1 else exchange.forward()
        flying.remove(exchange)
        return answer

    with proxy(sound, handle) as url:
        done = check(url)
    assert list(done.faults) == ["concurrent"], done.stdout
    paths, crowds, keys = zip(*seen, strict=True)
    native = {"/props", "/lora-adapters", "/tokenize", "/apply-template", "/completion"}
    assert set(paths) == {"/v1/models", CHAT, COMPLETIONS, *native}
    assert max(crowds) <= 4 and not set().union(*keys) & {"num_ctx", "keep_alive", "id_slot", "cache_prompt"}


def test_a_stream_that_loses_a_chunk(check, sound):
    def handle(exchange):
        status, text = exchange.forward()
        events = text.split("\n\n")
        return status, "\n\n".join(events[:2] + events[3:]) if (exchange.body or {}).get("stream") else text

    with proxy(sound, handle) as url:
        assert check(url).faults.keys() == {"streaming", "response-format"}


def test_numbers_that_are_not_finite_and_text_that_would_steer_a_page(check, sound, tmp_path):
    def spoil(reply):
        reply["content"] = "<script>alert(1)</script>\x1b[2J"
        for step in reply.get("completion_probabilities", []):
            for listed in step.get("top_logprobs", [])[-1:]:
                listed["logprob"] = None

    with proxy(sound, lambda x: x.edited(spoil) if x.path == "/completion" else x.forward()) as url:
        done = check(url)
    assert (done.cell.verdict, "\x1b" in done.stdout) == ("degenerate", False)
    page = (tmp_path / "reports/latest/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script>alert(1)" not in page


def test_it_backs_off_while_the_server_is_busy(check, sound):
    count, times = itertools.count(), []

    def handle(exchange):
        times.append(time.monotonic())
        return {5: (429, "{}", {"Retry-After": "1"}), 6: (503, "{}")}.get(next(count)) or exchange.forward()

    with proxy(sound, handle) as url:
        assert check(url).returncode == 0
    assert min(times[6] - times[5], times[7] - times[6]) >= 1


def hang(_):
    time.sleep(3)
    return 200, "{}"


BROKEN = {
    "gives no answer": ("hang", hang),
    "something other than JSON": ("crash", lambda _: (200, "<html>\n<b>Hello</b>")),
    "does not follow its API": ("crash", lambda _: (200, '{"choices": 7}')),
    "answers 500": ("crash", lambda _: (500, "it broke")),
    "is too busy": ("skip", lambda _: (503, "")),
    "wants a key": ("skip", lambda _: (401, "")),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_server_gets_one_line_at_first_and_a_verdict_later(check, sound, cause):
    (verdict, broken), count = BROKEN[cause], itertools.count()
    with proxy(sound, broken) as url:
        done = check(url, "--timeout", "2")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines()), cause in done.stderr) == (2, "", 1, True)
    assert check(sound).returncode == 0  # so that the short timeout below meets no recording
    with proxy(sound, lambda exchange: broken(exchange) if next(count) > 40 else exchange.forward()) as url:
        done = check(url, "--timeout", "2")
    assert (done.cell.verdict, cause in done.cell.reason, done.returncode) == (
        verdict,
        True,
        3 if verdict == "skip" else 1,
    )


def test_a_server_that_is_down_or_lacks_the_model(check, sound):
    down, lacking = check(f"http://127.0.0.1:{running.free_port()}"), check(sound, "--served-model", "other")
    assert (down.returncode, "cannot be reached: Connection refused" in down.stderr) == (2, True)
    assert (lacking.returncode, 'does not serve "other". It serves "F32.gguf"' in lacking.stderr) == (2, True)


def test_it_talks_to_its_url_alone_and_hides_a_key_that_is_echoed(command, chat_model, sound):
    elsewhere, key = [], "sk-a-secret-of-some-length"
    with proxy(sound, lambda exchange: elsewhere.append(exchange) or exchange.forward()) as other:
        env = {"HARNESS_API_KEY": key, "http_proxy": other, "HTTP_PROXY": other, "no_proxy": ""}
        with proxy(sound, lambda exchange: (307, "", {"Location": other + exchange.path})) as url:
            redirected = command("check", chat_model, url, env=env)
        with proxy(sound, lambda exchange: (500, json.dumps(dict(exchange.headers)))) as url:
            echoed = command("check", chat_model, url, env=env)
        in_url = command("check", chat_model, other.replace("//", f"//me:{key}@"))
    assert (elsewhere, "which is not followed" in redirected.stderr, "Bearer (the key)" in echoed.stderr) == (
        [],
        True,
        True,
    )
    assert (in_url.returncode, key in in_url.stderr + echoed.stderr) == (2, False)


def test_an_error_on_a_broken_character_is_no_fault_of_the_model(check, sound):
    """llama-server 8646 answers so, and any model may give such a byte after random tokens."""
    count = itertools.count()

    def handle(exchange):
        is_fresh = exchange.path == "/completion" and len(exchange.body["prompt"]) == 96 and not next(count)
        return (500, '{"error": "Failed to parse input at pos 0: \ufffd"}') if is_fresh else exchange.forward()

    with proxy(sound, handle) as url:
        done = check(url, "--strict")
    assert (done.returncode, "an error in place of 1 answer" in done.stdout) == (0, True), done.stdout
