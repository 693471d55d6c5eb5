"""An encoder's one probe of its own: the pooled output."""

from functools import partial

from harness.probes.common import Named, Probes


class EncoderProbes(Probes):
    needs = ("encode",)

    def _own(self, *, production: bool) -> Named:
        if pooled := self._golden.group("pooled"):
            yield "pooled", partial(self._forced, pooled, self._mode)
