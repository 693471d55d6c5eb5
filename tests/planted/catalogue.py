"""Every planted fault that gives wrong output, by its kind. Those marked quick run in the tests."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.golden import stream
from tests.helpers import artifact_of, make_case
from tests.models import BART, BERT, GPT2, LLAMA, M2M, T5, WHISPER
from tests.planted.checkpoints import edit_json, edit_vocabulary, edited_checkpoint, split_vocabulary, swap

MODELS = {"llama": LLAMA, "t5": T5, "gpt2": GPT2, "bart": BART, "m2m": M2M, "bert": BERT, "whisper": WHISPER}
INPUTS = {"m2m": {"target_language": "de"}}
ATTENTION, MLP = "model.layers.1.self_attn.", "model.layers.1.mlp."
BIAS = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"


@dataclass(frozen=True)
class Fault:
    kind: str
    name: str
    model: str
    verdict: str  # in float32
    weights: Callable | None = None
    config: dict | None = None
    folder: Callable | None = None
    backend: str = ""
    probe: str = ""  # one that has to show it
    quick: bool = False


def change(name, function):
    return lambda tensors: tensors.update({name: function(tensors[name])})


def add(name, index, amount):
    def edit(tensors):
        tensors[name][index] += amount

    return edit


def through_float16(tensors):
    tensors.update({name: tensor.astype(np.float16).astype(np.float32) for name, tensor in tensors.items()})


def fine_tune(tensors):
    """Read the other way round: the reference is the fine-tune, and this is its base."""
    for name in (name for name in tensors if "layer" in name):
        tensors[name] = tensors[name] * (1 + 0.002 * stream.normal(name, tensors[name].shape))


def shift(name):
    return change(name, lambda w: np.roll(w, 1, axis=0))


def beside(name, change):
    """Adds a file that faster-whisper reads."""
    return lambda folder: (folder / name).write_text(json.dumps(change(folder)))


def swapped_tokenizer(folder):
    swap(tokens := json.loads((folder / "vocabulary.json").read_text()), 7, 8)
    return {"model": {"vocab": {token: index for index, token in enumerate(tokens)}}, "added_tokens": []}


def weights(name, model, edit, verdict="drift", **more):
    return Fault("weights", name, model, verdict, weights=edit, **more)


def config(name, model, values, **more):
    return Fault("config", name, model, "drift", config=values, **more)


def vocabulary(name, model, edit, verdict="mismatch", **more):
    return Fault("vocabulary", name, model, verdict, folder=edit, probe="audit", **more)


def setting(**values):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(values))


def serving(kind, name, model, backend, verdict, probe, **more):
    return Fault(kind, name, model, verdict, backend=f"tests.planted.engines:{backend}", probe=probe, **more)


def sharding(name, model, backend, probe="batched", **more):
    return Fault("sharding", name, model, "tp-drift", backend=f"tests.planted.shards:{backend}", probe=probe, **more)


FAULTS = [
    weights(
        "a NaN weight",
        "t5",
        add("encoder.block.0.layer.1.DenseReluDense.wo.weight", (0, 0), np.nan),
        "degenerate",
        quick=True,
    ),
    weights("one weight off by 0.01", "llama", add(MLP + "down_proj.weight", (3, 5), 0.01), quick=True),
    weights("a matrix transposed", "llama", change(ATTENTION + "o_proj.weight", np.transpose)),
    weights("a matrix scaled by 1.001", "llama", change(MLP + "up_proj.weight", lambda w: w * 1.001)),
    weights("a row zeroed", "llama", change(MLP + "gate_proj.weight", lambda w: w * (np.arange(len(w)) > 0)[:, None])),
    weights("gate and up swapped", "llama", lambda t: swap(t, MLP + "gate_proj.weight", MLP + "up_proj.weight")),
    weights("a bias dropped", "gpt2", change("transformer.h.1.mlp.c_proj.bias", np.zeros_like)),
    weights("a norm's weight left at 1", "t5", change("encoder.final_layer_norm.weight", np.ones_like)),
    weights("eight output rows shifted", "llama", add("lm_head.weight", slice(400, 408), 0.002), quick=True),
    weights("positions off by one", "gpt2", shift("transformer.wpe.weight")),
    weights("late positions wrong", "gpt2", add("transformer.wpe.weight", (slice(128, None), 0), 0.05), probe="long"),
    weights("the farthest bucket wrong", "t5", add(BIAS, 15, 0.5), probe="long", quick=True),
    weights("float32 that went through float16", "t5", through_float16),
    weights("logits scaled", "t5", change("lm_head.weight", lambda w: w / 8)),
    config("RoPE base ten times too large", "llama", {"rope_theta": 1e5}, quick=True),
    config("RoPE base 1% off", "llama", {"rope_theta": 10100.0}),
    config("RoPE scaled", "llama", {"rope_scaling": {"rope_type": "linear", "factor": 1.05}}),
    config("norm epsilon 1e-5 for 1e-6", "llama", {"rms_norm_eps": 1e-5}),
    config("exact GELU for tanh", "gpt2", {"activation_function": "gelu"}, quick=True),
    config("ReLU for GELU", "gpt2", {"activation_function": "relu"}),
    config("the last layer missing", "llama", {"num_hidden_layers": 1}),
    config("two heads for four", "gpt2", {"n_head": 2}),
    config("relative distance halved", "t5", {"relative_attention_max_distance": 64}),
    vocabulary(
        "two rare tokens swapped", "llama", lambda f: edit_vocabulary(f, lambda v: swap(v, 500, 501)), quick=True
    ),
    vocabulary("the vocabulary shifted", "t5", lambda f: edit_vocabulary(f, lambda v: v.insert(4, v.pop()))),
    vocabulary("a token respelled", "gpt2", lambda f: edit_vocabulary(f, lambda v: v.__setitem__(77, "?"))),
    vocabulary("the wrong end token", "llama", setting(eos_token="<s>"), quick=True),
    vocabulary("the wrong start token", "t5", setting(decoder_start_token="</s>"), "drift"),
    vocabulary("the wrong unknown token", "t5", setting(unk_token="▁9")),
    serving("vocabulary", "the last outputs lost", "llama", "LosesTheLastOutputs", "mismatch", "batched"),
    serving("stopping", "the end token ignored", "llama", "IgnoresEndToken", "mismatch", "greedy", quick=True),
    serving(
        "stopping", "a given end token ignored", "llama", "IgnoresGivenEndToken", "mismatch", "stopping", quick=True
    ),
    serving("stopping", "one token short", "t5", "StopsOneShort", "mismatch", "stopping"),
    serving("stopping", "one token over", "gpt2", "RunsOneOver", "mismatch", "stopping"),
    serving("search", "a repetition penalty left on", "gpt2", "PenalisesRepeats", "mismatch", "greedy"),
    serving("search", "answers in padding", "t5", "AnswersInPadding", "degenerate", "greedy", quick=True),
    serving("search", "beam search is greedy", "llama", "BeamIsGreedy", "mismatch", "beam", quick=True),
    serving("search", "beam scores averaged", "t5", "BeamScoreIsAveraged", "mismatch", "beam"),
    serving("batching", "rows of a batch cut short", "gpt2", "CutsRowsOfABatch", "mismatch", "greedy", quick=True),
    serving("batching", "padding attended to", "t5", "AttendsToPadding", "drift", "batched"),
    serving("batching", "rows out of order", "llama", "SortsRowsByLength", "mismatch", "greedy"),
    serving("batching", "wrong only when alone", "llama", "WrongWhenAlone", "drift", "single", quick=True),
    serving("batching", "long prompts cut silently", "t5", "TruncatesLongPrompts", "drift", "long"),
    serving("state", "prefill drops a token", "llama", "PrefillDropsAToken", "drift", "prefill", quick=True),
    serving("state", "spoilt by a long request", "llama", "SpoiltByALongRequest", "drift", "repeated", quick=True),
    serving(
        "state", "threads share a buffer", "llama", "SharesABufferBetweenThreads", "drift", "concurrent", quick=True
    ),
    sharding("the first heads' position bias", "t5", "FirstHeadsBias", quick=True),
    sharding("a lost reduction", "t5", "LostReduction"),
    sharding("a mean for a sum", "t5", "MeanInsteadOfSum"),
    sharding("reduced in float16", "t5", "ReducedInHalfPrecision"),
    sharding("a duplicated shard", "t5", "DuplicatedShard"),
    sharding("one rank astray", "t5", "OneRankAstray", "ranks", quick=True),
    sharding("a bias added on each rank", "llama", "BiasOnEveryRank"),
    sharding("not sharded at all", "llama", "NotSharded", "sharded", quick=True),
    serving("translation", "the wrong target language", "m2m", "WrongTargetLanguage", "drift", "batched", quick=True),
    serving("translation", "no forced first token", "m2m", "ForcesNoFirstToken", "degenerate", "batched"),
    serving("translation", "the source's padding attended to", "m2m", "AttendsToPadding", "drift", "batched"),
    weights("BART's positions shifted", "bart", shift("model.decoder.embed_positions.weight")),
    weights("the base translator for its fine-tune", "m2m", fine_tune),
    serving("encoder", "the padding mask ignored", "bert", "IgnoresThePaddingMask", "drift", "batched", quick=True),
    serving("encoder", "token types ignored", "bert", "IgnoresTokenTypes", "drift", "random", quick=True),
    weights("BERT's positions shifted", "bert", shift("embeddings.position_embeddings.weight")),
    weights(
        "the pooler's bias dropped", "bert", change("pooler.dense.bias", np.zeros_like), probe="pooled", quick=True
    ),
    weights("the base encoder for its fine-tune", "bert", fine_tune),
    config("BERT's GELU approximated", "bert", {"hidden_act": "gelu_new"}),
    serving("speech", "the wrong language token", "whisper", "WrongSpokenLanguage", "drift", "batched", quick=True),
    serving(
        "speech",
        "the wrong language detected",
        "whisper",
        "DetectsTheLeastLikelyLanguage",
        "mismatch",
        "language",
        quick=True,
    ),
    serving("speech", "timestamps late", "whisper", "TimestampsRunLate", "mismatch", "timestamps", quick=True),
    weights("Whisper's positions shifted", "whisper", shift("model.encoder.embed_positions.weight")),
    weights("the base Whisper for its fine-tune", "whisper", fine_tune),
    Fault(
        "speech",
        "no tokens suppressed",
        "whisper",
        "mismatch",
        folder=setting(suppress_ids=[]),
        probe="greedy",
        quick=True,
    ),
    vocabulary("a language missing", "whisper", setting(lang_ids=[438, 439, 440]), quick=True),
    vocabulary("other alignment heads", "whisper", setting(alignment_heads=[[1, 1]]), quick=True),
    vocabulary(
        "another mel count", "whisper", beside("preprocessor_config.json", lambda _: {"feature_size": 128}), quick=True
    ),
    vocabulary("another tokenizer.json", "whisper", beside("tokenizer.json", swapped_tokenizer), quick=True),
    serving("search", "nonsense after a tie", "gpt2", "LosesItsWay", "mismatch", "greedy"),
    serving("search", "a translator's nonsense after a tie", "t5", "LosesItsWay", "mismatch", "greedy"),
    serving(
        "speech", "a transcript that turns to nonsense", "whisper", "TranscribesNonsenseAfterATie", "mismatch", "greedy"
    ),
    serving("batching", "one answer too many", "llama", "AnswersOneTooMany", "mismatch", "batched"),
    vocabulary(
        "two source tokens swapped", "t5", lambda f: split_vocabulary(f, lambda v: swap(v, 300, 301)), quick=True
    ),
    weights(
        "a NaN in a row that no probe reads",
        "gpt2",
        add("transformer.wpe.weight", (1000, 0), np.nan),
        "degenerate",
        probe="audit",
        quick=True,
    ),
    weights("the base chat model for its fine-tune", "llama", fine_tune),
]


async def converted(reference: dict, pool, settings, stored="float32"):
    """The reference's folder, and a real conversion of it."""
    variant = {"backend": "ctranslate2", "convert": {} if stored == "float32" else {"quantization": stored}}
    return await artifact_of(reference, variant, pool, settings)


async def planted_case(fault, folder, pool, settings, *, seed=0, dtypes=("float32",), stored=()):
    """CTranslate2 carries the fault in float32 and int8, and transformers in bfloat16 or when sharded.

    Each `stored` type adds a folder of that type, computed in float32.
    """
    reference = {"architecture": MODELS[fault.model], "seed": seed}
    (checkpoint, _), source = await converted(reference, pool, settings), reference
    if fault.weights or fault.config:
        checkpoint = edited_checkpoint(checkpoint, folder / "checkpoint", weights=fault.weights, config=fault.config)
        source = {"model": str(checkpoint)}

    async def conversion(stored_as):
        _, path = await converted(source, pool, settings, stored_as)
        if fault.folder and not (folder / stored_as).exists():
            fault.folder(shutil.copytree(path, folder / stored_as))
        return folder / stored_as if fault.folder else path

    variants = {}
    for dtype, stored_as in [*((x, "float32") for x in dtypes), *(("float32", x) for x in stored)]:
        engine = "transformers" if dtype == "bfloat16" or fault.kind == "sharding" else "ctranslate2"
        if engine == "transformers" and (dtype == "int8" or fault.folder or stored_as != "float32"):
            continue
        variant = {"backend": fault.backend or engine, "dtypes": dtype, "tensor_parallel": fault.kind == "sharding"}
        variant["path"] = str(await conversion(stored_as) if engine == "ctranslate2" else checkpoint)
        name = dtype if stored_as == "float32" else f"stored {stored_as}"
        variants[name] = variant | ({"load": {"engine": engine}} if "engines" in fault.backend else {})
    return make_case(fault.model, {"reference": reference, "inputs": INPUTS.get(fault.model, {}), "variants": variants})
