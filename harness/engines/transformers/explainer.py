"""transformers' own reproducer."""

from pathlib import Path

from harness.explain.explainer import Explainer, Script
from harness.explain.observations import Shrunk

_SHARDED_BY_THE_HARNESS = ("t5", "mt5", "umt5")


class TransformersExplainer(Explainer):
    async def script(self, shrunk: Shrunk) -> Script:
        """Anything but the library's own plain way of running a model needs the backend that ran it."""
        subject, reference = self.subject, self.subject.run.recorded.reference
        plain = len(shrunk.rows) == 1 and shrunk.mode == "forward" and not shrunk.before
        has_a_plan = subject.cell.ranks == 1 or subject.variant.tp_plan
        if plain and (has_a_plan or (await reference.shape()).model_type not in _SHARDED_BY_THE_HARNESS):
            return Script(Path(__file__).with_name("reproducer.py.jinja"))
        return await super().script(shrunk)
