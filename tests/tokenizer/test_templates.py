import pytest
import transformers
from huggingface_hub import snapshot_download

from harness.tokenizer.base import Tokenizer
from harness.tokenizer.templates import template_item
from tests.models import SMOLLM2

TEMPLATE = """\
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for message in messages %}
  {%- if message.role == 'observation' %}<seen>{{ message.content }}
  {%- elif message.tool_calls %}<call>{{ message.tool_calls[0].function.name }}
  {%- elif message.reasoning %}<why>{{ message.reasoning }}
  {%- elif '/quiet' in message.content %}<quiet>
  {%- else %}<{{ message.role }}>{{ message.content }}
  {%- endif %}
{%- endfor %}
{%- if enable_thinking is false %}<think></think>{% endif %}"""


@pytest.fixture(scope="module")
def judged(isolated):
    reference = transformers.AutoTokenizer.from_pretrained(
        snapshot_download(**SMOLLM2, allow_patterns="tokenizer*.json")
    )

    def judge(own_template, template=TEMPLATE):
        own, reference.chat_template = Tokenizer(None), template
        own.chat_template = own_template
        return template_item(own, reference, [])

    return judge


@pytest.mark.parametrize("text", ["Tools: ", "<seen>", "<call>", "<why>", "<quiet>", "<think>"])
def test_a_change_in_any_branch_is_found(judged, text):
    item = judged(TEMPLATE.replace(text, f"{text}!"))
    assert (item.verdict, "renders a conversation differently" in item.reason) == ("mismatch", True)


def test_another_spelling_passes_only_where_every_branch_was_taken(judged):
    assert judged(f"{{# A comment. #}}{TEMPLATE}").verdict == "pass"
    rare = "{% if messages | length == 40 %}long{% endif %}"
    assert judged(TEMPLATE + rare, TEMPLATE + rare).verdict == "pass"
    for item in (judged(TEMPLATE + rare), judged(TEMPLATE, TEMPLATE + rare)):
        assert (item.skip_cause, "messages | length == 40" in item.reason) == ("engine", True)
