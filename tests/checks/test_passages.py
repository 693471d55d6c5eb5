import numpy as np
import pytest

from harness.checks.quality import passages
from harness.checks.quality.distance import PASSAGES
from harness.checks.quality.limits import within_limits
from harness.compare.quality import quality_of
from harness.golden.golden import Input
from harness.golden.parts import load_parts, save_parts


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("width", [40, 30_000])
@pytest.mark.parametrize("noise", [0.01, 0.2, 1.5])
def test_what_is_kept_gives_the_kl_of_the_whole_vocabulary(width, noise, tmp_path):
    random = np.random.default_rng(0)
    expected = 2 * random.standard_normal((200, width))  # so flat that most of it is in the tail
    actual, target = expected + noise * random.standard_normal(expected.shape), random.integers(width, size=200)
    kept = passages.passage_of(Input(name="x", group="text", prompt=[1], target=target.tolist()), expected)
    save_parts({"x": PASSAGES.pack([kept])}, tmp_path / "parts")
    (stored,) = PASSAGES.unpack(load_parts(tmp_path / "parts")["x"])
    measured = quality_of([stored.measure(actual)], on_text=True)

    first, second = log_softmax(expected), log_softmax(actual)
    exact = (np.exp(first) * (first - second)).sum(axis=1)
    assert measured.kl == pytest.approx(exact.mean(), rel=0.015)
    assert measured.kl_p99 == pytest.approx(np.quantile(exact, 0.99), rel=0.2)
    assert measured.changed_tokens == (expected.argmax(axis=1) != actual.argmax(axis=1)).mean()
    assert measured.perplexity == pytest.approx(np.exp(-second[range(200), target].mean()))
    worse = measured.measures | {"perplexity_ratio": 1.2}
    assert [within_limits({"perplexity_ratio": x}, worse).verdict for x in (1.1, 1.3)] == ["over-limit", "pass"]


def test_a_text_is_cut_as_llama_perplexity_cuts_it():
    first, second = passages.cut(range(10, 30), 8, start=1)
    assert (first.prompt, first.target) == ([1, 11, 12, 13, 14], [15, 16, 17])
    assert (second.prompt[:2], second.target[-1]) == ([1, 19], 25)
