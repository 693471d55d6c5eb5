"""A reference that reads its weights as it runs, against one that holds them."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

from harness.checks.weights import CHECKSUMS
from harness.compare.limit import float32_limit
from harness.golden.noise import RMS, position_errors, rms
from harness.runner.driver import offered_in
from harness.sources.goldens import GoldenFile
from harness.sources.reference import ALWAYS_STREAM, Reference
from harness.weights.finite import stored_in
from tests.helpers import make_case, peak_of_recording, verdicts
from tests.models import BERT, GPT2, LLAMA, MIXTURE, T5, WHISPER
from tests.planted.checkpoints import with_experts_apart, with_mxfp4_experts

TRANSFORMERS = {"x": {"backend": "transformers"}}
SHORT = {"prompts": ["▁5 ▁6 ▁7", "▁9 ▁10"], "max_new_tokens": 4}
SIZES = {key: LLAMA[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
GPT_OSS = LLAMA | {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def reference(pool, settings):
    def make(table, inputs=None):
        case = make_case("x", {"reference": table, "inputs": inputs or {}, "variants": TRANSFORMERS})
        return Reference(case, pool, settings, miniature=False)

    return make


@pytest.fixture
def both(pool, settings, reference, monkeypatch, tmp_path):
    """The goldens of a kept and of a streamed reference, with every noise."""

    def record(table, inputs):
        for name, value in (("kept", ""), ("streamed", "1")):
            monkeypatch.setenv(ALWAYS_STREAM, value)
            own = reference(table, inputs)
            assert pool.wait(own.files()).streamed == bool(value)
            yield pool.wait(
                GoldenFile(own, replace(settings, goldens=tmp_path / name)).record("cpu", offered_in(own.case))
            )

    return record


def assert_alike(kept, streamed):
    assert [x.target for x in kept.entries] == [x.target for x in streamed.entries]
    differences = [x.sketch.values - y.sketch.values for x, y in zip(kept.entries, streamed.entries, strict=True)]
    noise = float32_limit(kept).level([entry.name for entry in kept.entries]).rms
    assert rms(position_errors(np.concatenate(differences))) < 2 * noise
    assert [(x.name, x.sums, x.expected) for x in kept.part(CHECKSUMS)] == [
        (x.name, x.sums, x.expected) for x in streamed.part(CHECKSUMS)
    ]
    assert kept.noise.keys() == streamed.noise.keys()
    for name, noise in kept.noise.items():
        # Where a rounding flips a route, it does so by chance.
        share = 0.25 if name.startswith("stored") or "expert" not in str(kept.declared) else 2
        assert streamed.noise[name].by_sequence[:, RMS].mean() == pytest.approx(
            noise.by_sequence[:, RMS].mean(), rel=share
        ), name


@pytest.mark.parametrize(
    "model",
    [
        LLAMA,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (T5, GPT2, BERT, WHISPER, SIZES | {"model_type": "mamba"})),
    ],
    ids=lambda model: model["model_type"],
)
def test_a_streamed_golden_is_the_kept_one_within_float32s_noise(both, model):
    assert_alike(*both({"architecture": model}, {} if model is WHISPER else SHORT))


def test_experts_that_are_stored_apart_are_streamed_as_transformers_stacks_them(both, pool, reference, tmp_path):
    model = with_experts_apart(pool.wait(reference({"architecture": MIXTURE}).folder()), tmp_path / "model")
    assert_alike(*both({"model": str(model)}, SHORT))


@pytest.mark.slow
def test_experts_in_mxfp4_are_dequantized_as_they_are_read(both, pool, reference, tmp_path):
    model = with_mxfp4_experts(pool.wait(reference({"architecture": GPT_OSS}).folder()), tmp_path / "model")
    assert_alike(*both({"model": str(model)}, SHORT))


def test_a_streamed_reference_takes_an_artifacts_rounding(run, monkeypatch):
    monkeypatch.setenv(ALWAYS_STREAM, "1")
    variant = {"backend": "ctranslate2", "dtypes": ["float32", "int8"], "convert": {"quantization": "int8_float16"}}
    report = run({"architecture": LLAMA, "seed": 22}, {"x": variant}, inputs=SHORT)
    assert verdicts(report) == {"x-float32-1": "pass", "x-int8-1": "pass"}
    assert report.cells[0].hides_below < 1e-3 < report.cells[0].kl ** 0.5


@pytest.mark.slow
def test_streaming_never_holds_one_layers_experts(pool, reference, tmp_path):
    wide = MIXTURE | {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 128, "num_hidden_layers": 1}
    seeded = [pool.wait(reference({"architecture": x, "recipe": 2}).folder()) for x in (MIXTURE, wide)]
    models = seeded[0], with_experts_apart(seeded[1], tmp_path / "model")
    peak = peak_of_recording(models, tmp_path, every_noise=False, streamed=True)
    assert peak < 4 * 128 * 512 * 512  # the smaller of the two stacked tensors


@pytest.mark.parametrize(
    ("recipe", "dtype", "expected"), [(1, "F32", "a9ed77d6f196962d"), (2, "BF16", "1caed3e775b41717")]
)
def test_seeded_weights_never_change(pool, reference, recipe, dtype, expected):
    folder = pool.wait(reference({"architecture": LLAMA, "recipe": recipe}).folder())
    tensors = sorted(
        (name, kind, content.tobytes().hex()) for name, kind, content in stored_in(folder / "model.safetensors")
    )
    assert {kind for _, kind, _ in tensors} == {dtype}
    assert hashlib.sha256(json.dumps(tensors).encode()).hexdigest()[:16] == expected
