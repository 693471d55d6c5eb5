"""A whole check in one file: does the model go on from a row of ids as the reference does?"""

from dataclasses import dataclass

from harness.core.check import ModelCheck
from harness.core.finding import FaultKind, Finding, Probe, Verdict
from harness.core.instance import TextGeneration
from harness.golden.golden import Input
from harness.golden.parts import Part
from harness.protocol import Search

PROMPT = list(range(40, 47))


@dataclass(frozen=True)
class Continuation:
    prompt: list[int]
    tokens: list[int]


CONTINUATION = Part[Continuation]("counting", Continuation)
COUNTING = Probe[list[int]]("counting", generates=True)


class Counting(ModelCheck):
    probes = (COUNTING,)
    needs = (TextGeneration,)
    part = CONTINUATION

    def record(self, reference):
        (continued,) = reference.continued([Input(name="counting", group="text", prompt=PROMPT)], 3)
        return Continuation(PROMPT, continued.target)

    def ask(self, instance, golden):
        recorded = golden.part(CONTINUATION)

        def generate():
            search = Search(max_new_tokens=len(recorded.tokens))
            return list(instance[TextGeneration].generate([recorded.prompt], search)[0].tokens)

        yield COUNTING, generate

    def judge(self, evidence):
        expected, actual = evidence.golden.part(CONTINUATION).tokens, evidence.answer(COUNTING)
        if actual == expected:
            yield Finding(COUNTING.name, Verdict.PASS, "it counts on as the reference does")
        else:
            reason = f"it counts on with {actual}, and the reference with {expected}"
            yield Finding(COUNTING.name, Verdict.MISMATCH, reason, kind=FaultKind.TOKENS)
