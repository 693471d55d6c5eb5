"""An encoder's pooled output, and the output of its own head."""

from collections.abc import Iterator

from harness.backends.capabilities import OwnHead
from harness.backends.client import NO_HEAD, BackendClient, Inapplicable
from harness.compare.probes import judge_forced, on_every_rank
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import Finding, Probe
from harness.core.instance import Instance
from harness.core.trace import ProbeRun
from harness.golden.golden import Golden
from harness.protocol import EncoderBackend
from harness.weights.unpaired import NO_POOLER

POOLED = Probe[None]("pooled", "the pooled output", required=False, is_a_feature=True)
HEAD = Probe[None]("head", "the output of its head", sees_every_token=True)


class EncoderOutputs(ModelCheck):
    probes = (POOLED, HEAD)
    needs = (BackendClient, EncoderBackend)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        client = instance[BackendClient]

        def head() -> ProbeRun:
            if not instance.find(OwnHead):
                raise Inapplicable(NO_HEAD)
            return client.forced(golden.group("head"), client.loaded.modes[0])

        def pooled() -> ProbeRun:
            if not golden.group("pooled"):
                raise Inapplicable(NO_POOLER)
            return client.forced(golden.group("pooled"), client.loaded.modes[0])

        yield POOLED, pooled
        if golden.group("head"):
            yield HEAD, head

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        return on_every_rank(evidence, self.probes, judge_forced)
