"""How far a backend's output is from the reference's, for the default limit on quality and a known fault's size."""

from collections.abc import Iterator, Mapping

import numpy as np

from harness.backends.client import BackendClient
from harness.checks.encoder import HEAD
from harness.checks.logits import BATCHED
from harness.checks.routes import OWN_ROUTES
from harness.compare.quality import quality_on_prompts
from harness.core.check import Evidence, ModelCheck, Sizes
from harness.core.conclude.sizes import COSINE, KL
from harness.golden.golden import Golden
from harness.golden.sketch import FORCED, SUMS, Floats, Sketch
from harness.report.exhibits import Outputs


class OutputSize(ModelCheck):
    """It measures on the prompts, and `conclude` judges."""

    needs = (BackendClient,)

    def judge(self, evidence: Evidence) -> Iterator[Sizes]:
        golden = evidence.golden
        sketches = evidence.run(OWN_ROUTES).sketches or evidence.run(BATCHED).sketches
        on_prompts = {name: sketch for name, sketch in sketches.items() if golden[name].group == "text"}
        if golden.facts.task == "encoder":
            key, size = COSINE, _worst_cosine(evidence, on_prompts)
        else:
            key, size = KL, _mean_kl(on_prompts, golden)
        if size is not None and np.isfinite(size):
            yield Sizes({key: size})


def _mean_kl(sketches: Mapping[str, Sketch], golden: Golden) -> float | None:
    if quality := quality_on_prompts(sketches, golden):
        return quality.kl
    # An engine that gives only the forced token's score: KL is the mean loss of that over the reference's choices.
    losses = [golden[name].sketch.values[:, FORCED] - x.values[:, FORCED] for name, x in sketches.items()]
    return max(float(np.concatenate(losses).mean()), 0) if losses else None


def _worst_cosine(evidence: Evidence, states: Mapping[str, Sketch]) -> float | None:
    """Of the embeddings where there are such, or else of the hidden states, or else of a classifier's scores."""
    golden, outputs = evidence.golden, evidence.get(Outputs)
    if outputs and outputs.worst_cosine is not None:
        return outputs.worst_cosine
    if states:
        return min(_cosine(x.values[:, SUMS], golden[name].sketch.values[:, SUMS]) for name, x in states.items())
    if not (scores := evidence.run(HEAD).sketches):
        return None
    own = np.concatenate([sketch.values[:, SUMS] for sketch in scores.values()])
    expected = np.concatenate([golden[name].sketch.values[:, SUMS] for name in scores])
    return _cosine(own - own.mean(axis=0), expected - expected.mean(axis=0))  # a constant score tells no inputs apart


def _cosine(first: Floats, second: Floats) -> float:
    return float(np.vdot(first, second) / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-30))
