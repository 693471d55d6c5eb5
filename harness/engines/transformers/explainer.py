"""transformers' own reproducer."""

from pathlib import Path

from harness.engines.transformers.layouts import distributed_config, without_dispatch
from harness.explain.explainer import Explainer, Script
from harness.explain.observations import Shrunk

_SHARDED_BY_THE_HARNESS = ("t5", "mt5", "umt5")


class TransformersExplainer(Explainer):
    async def script(self, shrunk: Shrunk) -> Script:
        """Anything but the library's own plain way of running a model needs the backend that ran it."""
        subject, reference = self.subject, self.subject.run.recorded.reference
        plain = len(shrunk.rows) == 1 and shrunk.mode == "forward" and not shrunk.before
        has_a_plan = subject.cell.ranks == 1 or subject.variant.tp_plan
        shape = await reference.shape()
        if plain and (has_a_plan or shape.model_type not in _SHARDED_BY_THE_HARNESS):
            load, layout = subject.variant.load, subject.cell.layout
            sizes = distributed_config(
                layout, subject.variant.tp_plan, load, shape.tp_plan, shape.experts * bool(shape.ep_plan)
            )
            values = {"sizes": sizes, "options": without_dispatch(load)}
            return Script(Path(__file__).with_name("reproducer.py.jinja"), values)
        return await super().script(shrunk)
