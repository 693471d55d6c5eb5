"""Conversations with tools, their results, reasoning, documents and switches, on a real llama-server."""

import json

import pytest

from tests.helpers import probes
from tests.servers import running
from tests.servers.proxy import only_openai, proxy
from tests.servers.tool_model import TEMPLATES

pytestmark = pytest.mark.needs("llama-server")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ONLY_THESE = ("--skip", "tool-calls", "--skip", "reasoning")


@pytest.fixture(scope="module")
def served(tool_models):
    model, file = tool_models("json")
    with running.llama_server(file) as url:
        yield model, url


def editing(change):
    def handle(exchange):
        if exchange.body and "messages" in exchange.body:
            change(exchange.body)
        return exchange.forward()

    return handle


def without(key):
    return lambda body: [message.pop(key, None) for message in body["messages"]]


def last_three(body):
    body["messages"] = body["messages"][-3:]


def without_results(body):
    body["messages"] = [x | {"content": ""} if x["role"] == "tool" else x for x in body["messages"]]


@pytest.mark.parametrize(
    ("change", "probe", "cause"),
    [
        (last_three, "template", "another chat template"),
        (without("tool_calls"), "conversations", "with a tool call and its result"),
        (without("reasoning_content"), "conversations", "with reasoning in an earlier turn"),
        (without_results, "conversations", "with a tool call and its result"),
        (lambda body: body.pop("chat_template_kwargs", None), "conversations", "with documents"),
    ],
)
def test_what_a_gateway_drops_is_named(check, served, change, probe, cause):
    model, url = served
    with proxy(url, editing(change)) as gateway:
        done = check(gateway, *ONLY_THESE, model=model)
    assert (done.returncode, cause in done.faults.get(probe, "")) == (1, True), done.stdout


@pytest.mark.thorough
def test_by_counts_alone_a_dropped_call_fails_and_options_for_the_template_are_not_expected(check, served):
    model, url = served
    drops_options = only_openai(CHAT, COMPLETIONS, change=lambda body: body.pop("chat_template_kwargs", None))
    drops_calls = only_openai(CHAT, COMPLETIONS, change=lambda body: "messages" in body and without("tool_calls")(body))
    with proxy(url, drops_options) as first, proxy(url, drops_calls) as second:
        right, wrong = check(first, model=model), check(second, *ONLY_THESE, model=model)
    assert (right.returncode, probes(right.cell)["conversations"], probes(right.cell)["tool-calls"]) == (
        0,
        "pass",
        "pass",
    ), right.stdout
    assert "the switch enable_thinking=false" in str(right.cell.out_of_scope)
    assert "tokens for the reference's" in wrong.faults["conversations"], wrong.stdout


def test_a_template_that_lacks_the_tools_fails(check, tool_models, tmp_path):
    model, file = tool_models("json")
    (tmp_path / "t.jinja").write_text(
        (TEMPLATES / "json.jinja").read_text().replace("if tools or", "if").replace("if tools", "if false")
    )
    with running.llama_server(file, "--chat-template-file", tmp_path / "t.jinja") as url:
        done = check(url, model=model)
    assert (done.returncode, "does not give them to the model" in done.faults["tools"]) == (1, True), done.stdout


@pytest.mark.thorough
def test_a_prompt_files_request_reaches_the_server_whole(check, served, tmp_path):
    model, url = served
    tool = {
        "type": "function",
        "function": {"name": "mine", "description": "Mine.", "parameters": {"type": "object", "properties": {}}},
    }
    request = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "parallel_tool_calls": False}
    (tmp_path / "p.jsonl").write_text(json.dumps(request))
    seen = []

    def drop_mine(body):
        if body.get("tools") == [tool]:
            seen.append(body.pop("tools") and body["parallel_tool_calls"])

    with proxy(url, editing(drop_mine)) as gateway:
        right, wrong = (check(x, "--prompts", "p.jsonl", *ONLY_THESE, model=model) for x in (url, gateway))
    assert right.returncode == 0, right.stdout
    assert (wrong.faults["conversations"].startswith("with prompt 1, "), set(seen)) == (True, {False}), wrong.stdout
