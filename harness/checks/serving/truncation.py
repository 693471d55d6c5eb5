"""Does a server cut a long prompt, and give no error?"""

from collections.abc import Iterator
from functools import partial

from harness.checks.serving.asking import Asker
from harness.checks.serving.heard import refused
from harness.checks.serving.requests import NO_COUNT, passed, request_fault
from harness.checks.serving.texts import texts_in
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import Finding, Link, Probe, checked, out_of_scope
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.instances.server.answers import Description
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import InternalError, Refused

# The tokens sent, and those taken; none if it was refused.
TRUNCATION = Probe[tuple[int, int | None]]("truncation", is_a_feature=True)

_PAST_THE_CONTEXT = 64
# A server that refuses a long prompt computes nothing. One that may cut it computes its whole context.
_LONGEST_TO_REFUSE, _LONGEST_TO_CUT, _PAST_USUAL_CONTEXTS = 40_000, 8_448, 4_200
_NEARLY_ALL = 0.98  # of a long text: another tokenizer may count it a little differently


class Truncation(ModelCheck):
    probes = (TRUNCATION,)
    link = Link.REQUEST
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        yield TRUNCATION, partial(_send_a_long_prompt, Asker(instance, golden))

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        said, longest = evidence.get(Description), texts_in(evidence.golden).longest
        assert said
        yield refused(evidence, TRUNCATION) or _judge(evidence.answer(TRUNCATION), said, longest)
        yield checked("long prompts", TRUNCATION.name)


def _send_a_long_prompt(asker: Asker) -> tuple[int, int | None] | None:
    said, longest = asker.client.description, asker.texts.longest
    if said.default_context or (said.context and longest and said.context >= longest and said.cuts):
        return None  # its settings decide
    unknown = min(_PAST_USUAL_CONTEXTS, (longest or _PAST_USUAL_CONTEXTS) - _PAST_THE_CONTEXT)
    length = said.context + _PAST_THE_CONTEXT if said.context else unknown
    if length > (_LONGEST_TO_REFUSE if said.cuts is False else _LONGEST_TO_CUT):
        return None
    filler = asker.golden.group("random")[0].target[:1] if said.takes_ids else " a"
    try:
        if (taken := asker.ask(filler * length, 1).prompt_tokens) is None:
            raise Refused(200, NO_COUNT)
    except Refused as refusal:
        if refusal.status == 200:
            raise
        taken = None
    except InternalError:  # a poor way to refuse, but no silent one
        taken = None
    return length, taken


def _judge(long_prompt: tuple[int, int | None] | None, said: Description, longest: int | None) -> Finding:
    takes = f", although the model takes {longest:,}" if longest else ""
    if long_prompt:
        sent, taken = long_prompt
        if taken is None:
            return passed("truncation", f"a prompt of {sent:,} tokens is refused, and not cut")
        is_cut = taken <= said.context if said.context else taken < _NEARLY_ALL * sent
        if not is_cut or (longest and taken >= _NEARLY_ALL * longest):
            return passed("truncation", f"it takes a prompt of {taken:,} tokens")
        reason = f"{said.title} cuts a long prompt, and gives no error: it took {taken:,} of {sent:,} tokens{takes}"
        return request_fault("truncation", reason, "", said)
    context = said.default_context or said.context
    if context and longest and context >= longest:
        return passed("truncation", f"it takes the model's whole length of {longest:,} tokens")
    if said.cuts:
        reason = f"{said.title} cuts a prompt at {context:,} tokens, and gives no error{takes}"
        return request_fault("truncation", reason, "That is by its settings. No such prompt was sent.", said)
    if said.cuts is False:
        return passed("truncation", "by its settings it refuses a prompt that is too long")
    why = f"a prompt past its {said.context:,} tokens could load the server heavily, so none was sent"
    return out_of_scope("truncation", why)
