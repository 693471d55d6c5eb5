"""Tool calls, reasoning and response_format: a real llama-server, a model that uses them, and a puppet."""

import json
import re

import pytest

from harness.checks.serving.parsing.check import built_in_requests
from harness.checks.serving.parsing.style import tool
from tests.helpers import probes, unexamined
from tests.programs import thorough
from tests.servers import running
from tests.servers.proxy import only_openai, proxy

pytestmark = pytest.mark.needs("llama-server")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def servers(tool_models):
    with running.llama_server(tool_models("json")[1]) as first, running.llama_server(tool_models("xml")[1]) as second:
        yield {"json": first, "xml": second}


@pytest.mark.parametrize("style", ["json", "xml"])
def test_a_server_that_calls_tools_passes(check, servers, tool_models, style):
    done = check(servers[style], "--strict", model=tool_models(style)[0], whole=style == "json")
    found = probes(done.cell)
    assert (done.returncode, done.cell.requests < 500) == (0, True), done.stdout
    assert {found[x] for x in ("conversations", "tool-calls", "response-format", "streaming", "chat")} == {"pass"}
    assert found.get("reasoning") == {"json": "pass"}.get(style)


def test_a_tool_of_the_users_that_the_model_never_called_is_said_to_be_untested(check, servers, tool_models, tmp_path):
    row = {
        "messages": [{"role": "user", "content": "Good day."}],
        "tools": [tool("greet", "Greets.", [], person="string")],
    }
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    done = check(servers["json"], "--prompts", "p.jsonl", model=tool_models("json")[0])
    assert (done.returncode, "calls of your own tools (the model made none" in done.stdout) == (0, True), done.stdout


def whole(change):
    def handle(exchange):
        if exchange.path != CHAT:
            return exchange.forward()
        return exchange.edited(lambda reply: change(reply["choices"][0]))

    return handle


def streamed(pattern, replacement):
    def handle(exchange):
        status, text = exchange.forward()
        return status, re.sub(pattern, replacement, text) if (exchange.body or {}).get("stream") else text

    return handle


def in_arguments(old, new):
    def change(choice):
        for call in choice["message"].get("tool_calls", ()):
            call["function"]["arguments"] = call["function"]["arguments"].replace(old, new)

    return whole(change)


def answer_as_reasoning(choice):
    if (message := choice["message"]).get("reasoning_content"):
        message |= {"reasoning_content": message["reasoning_content"] + message["content"], "content": ""}


@pytest.mark.parametrize(
    ("style", "handle", "probe", "cause"),
    [
        ("json", in_arguments("-0.25", "0.25"), "tool-calls", "the arguments"),
        ("xml", in_arguments("3", '"3"'), "tool-calls", "the integer 3 comes as a text"),
        thorough("xml", in_arguments("<", "&lt;"), "tool-calls", "is not one that the model wrote"),
        (
            "json",
            whole(lambda x: x["message"].get("tool_calls") and x["message"].update(content="")),
            "tool-calls",
            'does not get "At"',
        ),
        (
            "json",
            whole(lambda x: x["message"].get("tool_calls") and x.update(finish_reason="stop")),
            "tool-calls",
            "would not run the call",
        ),
        thorough("xml", in_arguments('\\")', ""), "tool-calls", "is not one that the model wrote"),
        ("json", streamed('"id":"\\w+","type"', '"type"'), "tool-calls", "a call has no id"),
        thorough("json", streamed("Z", "S"), "tool-calls", "when streamed, the arguments"),
        ("json", whole(answer_as_reasoning), "reasoning", "parted at another place"),
        thorough(
            "json",
            streamed('"reasoning_content":"[^"]*"', '"content":""'),
            "reasoning",
            "when streamed, the client does not get",
        ),
        ("xml", streamed('("content":"[^"]*)🙂', "\\1🙂🙂"), "response-format", "streamed text is not"),
    ],
)
def test_each_garbled_reply_fails_with_its_cause(check, servers, tool_models, style, handle, probe, cause):
    with proxy(servers[style], handle) as url:
        done = check(url, model=tool_models(style)[0])
    assert (done.returncode, cause in done.faults.get(probe, "")) == (1, True), done.stdout


@pytest.mark.parametrize("style", ["json", "xml"])
@pytest.mark.thorough
def test_a_server_that_parses_no_call_fails(check, tool_models, style):
    model, file = tool_models(style)
    with running.llama_server(file, "--skip-chat-parsing") as url:
        done = check(url, model=model)
    assert "and the client gets none" in done.faults.get("tool-calls", ""), done.stdout


def test_a_response_format_that_is_ignored_fails(check, sound):
    with proxy(sound, only_openai(CHAT, COMPLETIONS, change=lambda body: body.pop("response_format", None))) as url:
        assert "does not keep to it" in check(url).faults["response-format"]


def test_a_response_format_that_reasoning_never_comes_to_is_a_gap(check, sound):
    def still_reasoning(exchange):
        if "response_format" not in (exchange.body or {}):
            return exchange.forward()
        if exchange.body.get("stream"):
            return 400, '{"error": "no streams"}'
        status, text = exchange.forward()
        message = {"role": "assistant", "content": "", "reasoning_content": "Snow, then."}
        (reply := json.loads(text))["choices"][0] |= {"message": message, "finish_reason": "length"}
        return status, json.dumps(reply)

    with proxy(sound, still_reasoning) as url:
        done = check(url)
    assert (done.returncode, [gap.name for gap in done.cell.not_examined]) == (3, ["response-format"]), done.stdout


@pytest.mark.thorough
def test_tool_calls_that_could_not_be_tested_are_a_gap(check, servers, tool_models):
    def refuse_tools(exchange):
        return (400, '{"error": "no tools"}') if "tools" in (exchange.body or {}) else exchange.forward()

    with proxy(servers["xml"], refuse_tools) as url:
        done = check(url, model=tool_models("xml")[0])
        accepted = check(url, "--accept", "tool-calls", "--accept", "conversations", model=tool_models("xml")[0])
    assert (done.returncode, "no tools" in unexamined(done.cell)["tool calls"], accepted.returncode) == (3, True, 0), (
        done.stdout
    )


@pytest.mark.thorough
def test_a_reasoning_models_chats_are_judged_by_their_numbers_and_their_streams(check, sound):
    """The gateway gives every answer as reasoning, as a server does that has not come to the end of it."""

    def reasoning(wrong):
        def handle(exchange):
            status, text = only_openai(CHAT, COMPLETIONS)(exchange)
            if exchange.path != CHAT or "response_format" in exchange.body:
                return status, text
            if exchange.body.get("stream"):
                return status, text.replace('"content":"', '"reasoning_content":"' + "x" * (wrong == "streams"))
            choice = (reply := json.loads(text))["choices"][0]
            choice["message"] |= {"reasoning_content": choice["message"]["content"], "content": None}
            for step in (choice.get("logprobs") or {}).get("content", ()) if wrong == "numbers" else ():
                step["top_logprobs"][-1]["logprob"] += 6
            return status, json.dumps(reply)

        return handle

    found = {}
    for wrong in ("", "numbers", "streams"):
        with proxy(sound, reasoning(wrong)) as url:
            found[wrong] = probes(check(url).cell)
    assert [(x["chat"], x["streaming"]) for x in found.values()] == [
        ("pass", "pass"),
        ("drift", "pass"),
        ("pass", "mismatch"),
    ]


def test_a_requests_own_tool_choice_has_to_be_kept(check, servers, tool_models, tmp_path):
    asked = built_in_requests()[0]
    rows = [{"messages": asked.messages, "tool_choice": "none"} | asked.options]
    rows += [{"messages": [*asked.messages, {"role": "assistant", "content": "Well"}]}]  # which llama-server continues
    rows += [{"messages": built_in_requests()[1].messages} | asked.options]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def dropping(exchange):
        (exchange.body or {}).pop("tool_choice", None)
        return exchange.forward()

    with proxy(servers["xml"], dropping) as url:
        right, wrong = (check(x, "--prompts", "p.jsonl", model=tool_models("xml")[0]) for x in (servers["xml"], url))
    assert (right.returncode, list(wrong.faults)) == (0, ["constraints"]), right.stdout + wrong.stdout
    assert "Your own tools were tested: you gave 1 request with tools, and 1 led to a call." in right.cell.notes
