"""Faults that need a trigger: a long decoding, a batch, a prefix of an awkward length, or one stream of several."""

import itertools
import json
import shutil
import threading

import pytest

from harness.report.model import load_report
from tests.helpers import probes, write_case
from tests.programs import thorough
from tests.servers import running
from tests.servers.chat_model import WORDS
from tests.servers.proxy import Exchange, only_openai, proxy

pytestmark = pytest.mark.needs("llama-server")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ONLY_ANSWERS, ONLY_BOUNDARIES = ("--skip", "boundaries"), ("--skip", "long-answers")


def is_long(exchange):
    return (exchange.body or {}).get("max_tokens", 0) > 128


def in_long_streams(change):
    """`change` takes a long stream's events."""

    def handle(exchange):
        status, text = exchange.forward()
        if not (is_long(exchange) and exchange.body.get("stream")):
            return status, text
        events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
        return status, "".join(f"data: {json.dumps(event)}\n\n" for event in change(events))

    return handle


def with_other_words(is_wrong):
    def change(events):
        for at, choice in enumerate(choice for event in events for choice in event["choices"]):
            part, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
            if part.get(key) and is_wrong(at):
                part[key] = f" {WORDS.split()[at % 7]}"
        return events

    return in_long_streams(change)


def penalty_in_chats(exchange):
    if exchange.path == CHAT:
        exchange.body.setdefault("repeat_penalty", 1.5)
    return exchange.forward()


def lower_limit(exchange):
    if is_long(exchange):
        exchange.body["max_tokens"] = 256
    return exchange.forward()


def ending_early(events):
    return [*events[:150], {"choices": [events[150]["choices"][0] | {"finish_reason": "stop"}]}]


@pytest.mark.parametrize(
    ("handle", "cause"),
    [
        (with_other_words(lambda at: at % 50 == 49), "tokens in long answers are not the reference's"),
        thorough(with_other_words(lambda at: at > 200), "none of them before token 20"),
        (penalty_in_chats, "applies a penalty to conversations by default"),
        thorough(lower_limit, "where 320 were asked for"),
        (in_long_streams(lambda events: events[:150]), "its stream breaks off"),
        thorough(in_long_streams(ending_early), "it ends after 15"),
    ],
    ids=["a draft in 50", "after 200", "a penalty in chats", "a limit", "a broken stream", "an early end"],
)
def test_each_fault_of_a_long_answer_fails_with_its_cause(check, sound, handle, cause):
    with proxy(sound, handle) as url:
        done = check(url, *ONLY_ANSWERS, whole=True)
    assert (done.returncode, list(done.faults), cause in done.faults.get("long-answers", "")) == (
        1,
        ["long-answers"],
        True,
    ), done.stdout


@pytest.mark.thorough
def test_a_server_without_log_probabilities_is_scored_by_its_text_however_it_is_chunked(check, sound):
    def in_threes(events):
        choices = [choice for event in events for choice in event["choices"]]
        text = "".join((x["delta"].get("content") or "") if "delta" in x else x["text"] for x in choices)
        chunks = [{"choices": [{"delta": {"content": text[at : at + 3]}}]} for at in range(0, len(text), 3)]
        return [*chunks, {"choices": [{"delta": {}, "finish_reason": choices[-1]["finish_reason"]}]}]

    hiding = only_openai(
        CHAT, COMPLETIONS, change=lambda body: [body.pop(x, None) for x in ("logprobs", "top_logprobs")]
    )
    found = []
    with proxy(sound, hiding) as plain:
        for handle in (in_long_streams(in_threes), with_other_words(lambda at: at % 50 == 49)):
            with proxy(plain, handle) as url:
                found.append(probes(check(url, *ONLY_ANSWERS, whole=True).cell)["long-answers"])
    assert found == ["pass", "mismatch"]


def test_without_the_reference_a_long_answer_is_held_to_short_pieces(call, sound, chat_model, tmp_path):
    def late_fault(exchange):
        def change(reply):
            for step in reply["completion_probabilities"][230::50]:
                step["id"] = 4521

        return exchange.edited(change) if is_long(exchange) else exchange.forward()

    shutil.copytree(chat_model, tmp_path / "model")
    with proxy(sound, late_fault) as url:
        variants = {name: {"url": x, "skip": ["boundaries"]} for name, x in (("right", sound), ("wrong", url))}
        write_case(tmp_path, "served", reference={"model": "../model"}, variants=variants)
        assert call("record", "served").returncode == 0
        shutil.rmtree(tmp_path / "model")
        done = call("run", "served", "--frozen")
    right, wrong = load_report(tmp_path / "reports/latest").cells
    assert (right.verdict, probes(right)["long-answers"]) == ("pass", "pass"), done.stdout
    assert "none of them before token 231" in wrong.reason, done.stdout


def moved_where(is_wrong):
    def change(reply):
        for step in (
            reply["completion_probabilities"]
            if is_wrong(reply["timings"]["cache_n"], reply["tokens_evaluated"])
            else ()
        ):
            for listed in step["top_logprobs"][1:]:
                listed["logprob"] -= 1

    def handle(exchange):
        is_listed = exchange.path == "/completion" and exchange.body.get("post_sampling_probs") is False
        return exchange.edited(change) if is_listed else exchange.forward()

    return handle


@pytest.mark.parametrize(
    ("is_wrong", "cause"),
    [
        (
            lambda cached, _: cached > 256 and cached % 256 == 1,
            "where a cached prefix ends 1 token past a block of 256",
        ),
        (
            lambda cached, length: not cached and 516 <= length <= 522,
            "where a prompt ends 5 tokens past a block of 512",
        ),
    ],
)
def test_a_fault_just_past_a_block(check, sound, is_wrong, cause):
    with proxy(sound, moved_where(is_wrong)) as url:
        done = check(url, *ONLY_BOUNDARIES, whole=True)
    assert (list(done.faults), cause in done.faults.get("boundaries", "")) == (["boundaries"], True), done.stdout
    assert (done.returncode, done.cell.link) == (1, "serving")


def test_one_stream_of_four_from_another_model_fails(check, sound, ggufs):
    turns = itertools.count()
    with running.llama_server(ggufs["F32"], "--rope-freq-base", "5") as other:

        def handle(exchange):
            if (exchange.body or {}).get("stream") and next(turns) % 4 == 2:
                return Exchange(other, exchange.path, exchange.body, exchange.headers).forward()
            return exchange.forward()

        with proxy(sound, handle) as url:
            done = check(url)
    assert "in 1 of 4 streams" in done.faults.get("streaming", ""), done.stdout


@pytest.mark.parametrize(("flags", "at_once", "tokens"), [((), 4, 320), (("--heavy",), 16, 1024)])
@pytest.mark.thorough
def test_the_load_is_gentle_unless_more_is_asked_for(check, ggufs, flags, at_once, tokens):
    lock, running_now, seen = threading.Lock(), set(), []

    def handle(exchange):
        with lock:
            running_now.add(exchange)
            seen.append((len(running_now), (exchange.body or {}).get("max_tokens", 0)))
        try:
            return exchange.forward()
        finally:
            running_now.remove(exchange)

    with running.llama_server(ggufs["Q8_0"], "-c", 2048) as server, proxy(server, handle) as url:
        done = check(url, *flags, whole=True)
    widest, longest = map(max, zip(*seen, strict=True))
    assert (done.returncode, 1 < widest <= at_once, longest) == (0, True, tokens), done.stdout
    assert (len(seen) < 500, "give --heavy" in " ".join(done.stdout.split())) == (not flags, not flags)
