"""A parsed message against what the model generated, in styles that the tests' servers do not have."""

import pytest

from harness.checks.serving.parsing.reading import misparsed
from harness.checks.serving.parsing.style import Style, tool
from harness.instances.server.answers import Call, Reply

TOOLS = [tool("save", "Saves.", [], text="string", amount="number")]
UNWRITTEN = Style(takes_tools=True, special={7: "<|tool_call|>"})  # its template writes no calls
PYTHONIC = Style(takes_tools=True, writes_calls=True, before_a_call="<|python|>[", special={7: "<|python|>"})
IN_JSON = Style(
    takes_tools=True,
    writes_calls=True,
    calls_in_json=True,
    before_a_call='<call>{"name":"',
    markup=["call", "name", "arguments"],
)
IN_XML = Style(
    takes_tools=True,
    writes_calls=True,
    before_a_call="<function=",
    around_a_value=(">", "</text>"),
    after_reasoning="</think>",
    markup=["function", "think"],
)
FIRST, SECOND = (f"<function=save><text>\n{x}\n</text></function>" for x in ("a.", "b."))
A, B = (Call("save", f'{{"text": "{x}"}}') for x in ("a.", "b."))
AS_JSON = '{"name": "save", "arguments": {"text": "K\\u00f6ln", "amount": 1e-7}}'
RIGHT = Call("save", '{"amount":0.0000001,"text":"Köln"}')


@pytest.mark.parametrize(
    ("style", "generated", "reply", "problem"),
    [
        (UNWRITTEN, f"<|tool_call|>[{AS_JSON}]", Reply(calls=[RIGHT]), ""),
        (UNWRITTEN, f"<|tool_call|>[{AS_JSON}]", Reply(content=f"[{AS_JSON}]"), "the client gets none"),
        (UNWRITTEN, f"[{AS_JSON}, {AS_JSON}]", Reply(calls=[RIGHT]), "made 2 calls, and the client gets 1"),
        (PYTHONIC, "<|python|>[save(text='Köln', amount=1e-07)]", Reply(calls=[RIGHT]), ""),
        (PYTHONIC, "<|python|>[save(text='Köln', amount=1e-06)]", Reply(calls=[RIGHT]), "did not generate"),
        (PYTHONIC, "<|python|>[save(text='Köln')]", Reply(calls=[Call("save", "{}")]), 'does not get "text"'),
        (IN_XML, FIRST + SECOND, Reply(calls=[A, B]), ""),
        (IN_XML, FIRST + SECOND, Reply(calls=[B, A]), "is not one that the model wrote"),
        (IN_XML, FIRST + SECOND, Reply(calls=[A], content=SECOND), "made 2 calls, and the client gets 1"),
        (IN_XML, f"{FIRST}</think>{SECOND}", Reply(calls=[B], content=f"{FIRST}</think>"), ""),  # a draft is no call
        (IN_JSON, f'<call>{{"type": "function", {AS_JSON[1:]}</call>', Reply(calls=[RIGHT]), ""),
        (IN_JSON, f"<call>{AS_JSON}</call>", Reply(calls=[RIGHT]), ""),
        (IN_JSON, f"Write {AS_JSON}", Reply(content=f"Write {AS_JSON}"), ""),  # without the marker it is no call
        (IN_JSON, f"<call>{AS_JSON[:-1]}", Reply(content=f"<call>{AS_JSON[:-1]}"), ""),  # nor is a malformed one
    ],
)
def test_only_the_templates_markup_may_be_lost(style, generated, reply, problem):
    found = misparsed(generated, reply, TOOLS, style)
    assert (problem in found, bool(found)) == (True, bool(problem)), found
