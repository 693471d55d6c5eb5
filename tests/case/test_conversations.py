"""Prompts that are requests to OpenAI's chat API."""

import json

import pytest

from harness.case.prompts import read_rows
from harness.core.inputs import Inputs
from harness.support.errors import HarnessError
from harness.support.files import digest
from harness.tokenizer.conversations import for_a_template

USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}


def read(tmp_path, row):
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    return read_rows(tmp_path / "p.jsonl")[0].prompt


def test_a_request_reaches_the_template_whole(tmp_path):
    messages = [
        USER,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    options = {
        "tools": [TOOL],
        "documents": [{"text": "a"}],
        "chat_template_kwargs": {"thinking": False},
        "reasoning_effort": "low",
    }
    given, kwargs = for_a_template(read(tmp_path, {"messages": messages, "tool_choice": "auto"} | options))
    assert kwargs == {"tools": [TOOL], "documents": [{"text": "a"}], "thinking": False, "reasoning_effort": "low"}
    assert (given[1]["content"], given[1]["tool_calls"][0]["function"]["arguments"], given[2]) == (
        "",
        {"x": 1},
        messages[2],
    )


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": [USER], "tols": []}, "the key 'tols' would not be used.*'tools'"),
        ({"messages": [USER], "temperature": 0.7}, "the harness chooses how to decode"),
        ({"prompt": "Hi", "tools": [TOOL]}, "the key 'tools' would not be used"),
        ({"text": "a", "text_pair": "b", "label": 1}, "the key 'label' would not be used"),
        ({"messages": [USER | {"audio": {}}]}, "messages.1: unknown key 'audio'"),
        (
            {"messages": [USER | {"content": [{"type": "image_url", "image_url": {}}]}]},
            "the `url` of an image in message 1",
        ),
        ({"messages": [USER], "tools": [{"name": "f"}]}, "tools.1: write a tool as"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[]"}}]}]},
            "a JSON object",
        ),
    ],
)
def test_what_would_not_be_used_is_an_error(tmp_path, row, said):
    with pytest.raises(HarnessError, match=f"line 1: .*{said}"):
        read(tmp_path, row)


def test_tools_make_a_golden_stale_and_a_plain_conversation_keeps_its_digest(tmp_path):
    plain, with_tools = (
        Inputs(prompts=[read(tmp_path, {"messages": [USER]} | more)], max_new_tokens=1, long_cap=2).digest
        for more in ({}, {"tools": [TOOL]})
    )
    assert with_tools != plain == digest({"prompts": [[USER]], "max_new_tokens": 1, "long_cap": 2})


def test_tools_that_the_template_does_not_read_are_an_error(call, chat_model, tmp_path):
    read(tmp_path, {"messages": [USER], "tools": [TOOL]})
    done = call("check", chat_model, "--prompts", "p.jsonl", "--static")
    assert (done.returncode, "has `tools`, which the model's chat template does not read" in done.stderr) == (2, True)
