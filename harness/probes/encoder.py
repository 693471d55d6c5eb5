"""An encoder's own probes: its pooler's output, and its head's."""

from functools import partial

from harness.probes.client import NO_HEAD, Inapplicable
from harness.probes.common import Named, Probes
from harness.trace.golden import Entry
from harness.trace.trace import ProbeRun


class EncoderProbes(Probes):
    needs = ("encode",)

    def _own(self, *, production: bool) -> Named:
        if pooled := self._golden.group("pooled"):
            yield "pooled", partial(self._forced, pooled, self._mode)
        if self._golden.group("head"):
            yield "head", self._head

    def _head(self) -> ProbeRun:
        if not hasattr(self._client.backend, "head"):
            raise Inapplicable(NO_HEAD)
        return self._forced(self._golden.group("head"), self._mode)

    def _ordinary(self) -> list[Entry]:
        return (
            super()._ordinary() if getattr(self._client.backend, "gives_states", True) else self._golden.group("head")
        )
