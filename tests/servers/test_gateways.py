"""A sound llama-server behind gateways. What a gateway hides gives a blunter check or "cannot tell", never a fault."""

import itertools
import json
import time
from email.utils import formatdate

import pytest

from tests.helpers import probes, unexamined
from tests.programs import thorough
from tests.servers.proxy import only_openai, proxy

pytestmark = pytest.mark.needs("llama-server")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.mark.parametrize("hidden", [("/tokenize", "/apply-template"), ("/props",)], ids=["tokens", "settings"])
@pytest.mark.parametrize(
    "answer", [(403, "{}"), thorough((401, "")), (200, "<html>Log in</html>")], ids=["403", "401", "page"]
)
def test_routes_that_it_keeps_to_itself(check, sound, hidden, answer):
    with proxy(sound, lambda x: answer if x.path.startswith(hidden) else x.forward()) as url:
        done = check(url)
    assert (done.returncode, probes(done.cell)["tokens"], probes(done.cell)["template"]) == (0, "pass", "pass"), (
        done.stdout
    )


@pytest.mark.parametrize(("given", "base"), [("/v1/openai", "/v1/openai"), ("/v2/models/a/v1", "/v2/models/a/v1")])
def test_a_base_url_of_its_own_and_a_user_agent(check, sound, given, base):
    def handle(exchange):
        route = exchange.path.removeprefix(base)
        if route not in ("/models", "/completions", "/chat/completions") or not exchange.headers["User-Agent"]:
            return 403, "{}"
        exchange.path = f"/v1{route}"
        return exchange.forward()

    with proxy(sound, handle) as url:
        done = check(url + given)
    assert (done.returncode, probes(done.cell)["prompts"]) == (0, "pass"), done.stdout + done.stderr


@pytest.mark.parametrize("keeps_the_form", [True, False])
def test_completions_that_are_turned_into_chats(check, sound, keeps_the_form):
    def as_completion(reply):
        reply["choices"][0]["text"] = reply["choices"][0].pop("message")["content"]

    def handle(exchange):
        if exchange.path != COMPLETIONS:
            return only_openai(CHAT)(exchange)
        body, exchange.path = exchange.body, CHAT
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        body |= {"top_logprobs": body["logprobs"], "logprobs": True} if "logprobs" in body else {}
        return exchange.edited(as_completion) if keeps_the_form else exchange.forward()

    with proxy(sound, handle) as url:
        done = check(url)
    assert (done.returncode, done.faults, probes(done.cell)["chat"]) == (3, {}, "pass"), done.stdout
    assert "the tokenizer" in unexamined(done.cell)


def test_one_bad_gateway_and_a_date_to_wait_for(check, sound):
    count, times = itertools.count(), []

    def handle(exchange):
        times.append(time.time())
        later = {"Retry-After": formatdate(time.time() + 3, usegmt=True)}
        return {30: (502, "<html>Bad Gateway</html>"), 40: (429, "{}", later)}.get(next(count)) or exchange.forward()

    with proxy(sound, handle) as url:
        assert check(url, "--strict").returncode == 0
    assert times[41] - times[40] >= 1.9


def test_a_server_that_has_died_behind_its_gateway(check, sound):
    count = itertools.count()
    with proxy(sound, lambda x: (502, "Bad Gateway") if next(count) > 60 else x.forward()) as url:
        done = check(url)
    assert (done.cell.verdict, "answers 502" in done.cell.reason) == ("crash", True)


def test_a_chat_answer_with_a_broken_character(check, sound):
    """llama-server 8646 answers so where an output is not valid UTF-8."""

    def handle(exchange):
        is_long = exchange.path == CHAT and exchange.body["max_tokens"] == 16 and exchange.body.get("logprobs")
        return (
            (500, json.dumps({"error": "Failed to parse: \ufffd"}, ensure_ascii=False))
            if is_long
            else exchange.forward()
        )

    with proxy(sound, handle) as url:
        done = check(url)
    assert (done.returncode, probes(done.cell)["chat"], "of a UTF-8 character" in done.stdout) == (0, "pass", True)


def refusing(is_refused, answer):
    return lambda exchange: answer if is_refused(exchange) else only_openai(CHAT, COMPLETIONS)(exchange)


def counting_nothing(exchange):
    if exchange.path not in (CHAT, COMPLETIONS):
        return only_openai()(exchange)
    return exchange.edited(lambda reply: reply.update(usage={"prompt_tokens": 0, "completion_tokens": 0}))


@pytest.mark.parametrize(
    ("handle", "status"),
    [
        (counting_nothing, 3),
        (refusing(lambda x: len((x.body or {}).get("messages", ())) > 32, (400, "at most 32 messages")), 3),
        (refusing(lambda x: x.path == COMPLETIONS, (403, "Missing Authentication Token")), 3),
        (refusing(lambda x: x.path == COMPLETIONS, (200, "<html>Welcome</html>")), 3),
        (refusing(lambda x: "presence_penalty" in (x.body or {}), (400, "not supported")), 0),
    ],
    ids=["no counts", "few messages", "403", "a page", "no penalties"],
)
def test_the_limits_of_hosted_apis_are_no_faults(check, sound, handle, status):
    with proxy(sound, handle) as url:
        done = check(url)
    assert (done.returncode, done.faults) == (status, {}), done.stdout + done.stderr


def test_a_default_limit_on_answers_behind_a_gateway(check, sound):
    with proxy(sound, only_openai(CHAT, COMPLETIONS, change=lambda body: body.setdefault("max_tokens", 32))) as url:
        assert "cuts an answer short" in check(url).faults["default-limit"]
