"""The cases on which `benchmarks.releases` sets today's code beside each release.

Each has the first release that could run it. A difference that is meant has its reason in CORRECTED.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tests.models import BART, BERT, GPT2, LLAMA, M2M, T5, WHISPER

FIRST, SECOND = RELEASES = ("7416933", "9be05c8")

CT2, HF = {"backend": "ctranslate2"}, {"backend": "transformers"}
GGUF, ONNX = {"backend": "llama.cpp"}, {"backend": "onnxruntime"}
BOTH = {"dtypes": ["float32", "int8"]}
SHARDED = {"tensor_parallel": True}

PLAIN = LLAMA | {"attention_bias": False}
GELU = PLAIN | {"vocab_size": 256, "intermediate_size": 96, "num_key_value_heads": 4, "hidden_act": "gelu"}
WINDOWED = {key: x for key, x in LLAMA.items() if "bias" not in key} | {"model_type": "mistral", "sliding_window": 8}
GEMMA = PLAIN | {"model_type": "gemma", "head_dim": 16}
TEXT = {"llama": LLAMA, "gpt2": GPT2, "t5": T5, "bart": BART}
MODELS = TEXT | {"m2m": M2M, "bert": BERT, "whisper": WHISPER}

# Edges that the built-in prompts do not have.
SHORT = {"prompts": ["one two three", "four"], "max_new_tokens": 8, "long_cap": 130}
ONE_TOKEN = {"prompts": ["one", "two", "three", "four"], "max_new_tokens": 16, "long_cap": 128}
ONE_STEP = {"prompts": ["one two three", "four five"], "max_new_tokens": 1, "long_cap": 128}

NEUTRAL = {"max_batch_size": 2}, {"max_batch_size": 64, "batch_type": "tokens"}
STEERING = (
    {"beam_size": 3, "length_penalty": 0.5},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"disable_unk": True, "suppress_sequences": [["▁9"]]},
)
STORED = ("float16", "bfloat16", "int8", "int8_float32", "int8_float16", "int8_bfloat16", "int16")

# By case and release: why today's result is the right one.
_REHEARSED = "CTranslate2's tensor parallel was skipped without GPUs, and is now rehearsed"
_ONE_TOKEN = "a prompt of one token gave no logits when the output was forced back, which was a false alarm"
_AS_A_VALUE = "the wrong activation is seen as a setting, where int8's noise had hidden it"
_ROUNDED_TWICE = "weights that went through float16 into another float type were taken for other weights"
CORRECTED: dict[tuple[str, str], str] = {
    **{(f"ct2-{name}", FIRST): _REHEARSED for name in ("t5-sharded", "llama-sharded", "t5-declared")},
    ("one-weight-off-by-0.01", FIRST): "the weights link finds the wrong weight, which int8's noise had hidden",
    **{(f"{name}-{inputs}", SECOND): _ONE_TOKEN for name in ("llama", "gpt2") for inputs in ("short", "one-token")},
    **{(name, SECOND): _ONE_TOKEN for name in ("gelu-declared", "gelu-declared-one-token")},
    **{(f"loaded-as-float16-{x}", SECOND): _ROUNDED_TWICE for x in ("bfloat16", "int8_float32", "int8_bfloat16")},
    (
        "loaded-as-float16-bfloat16",
        FIRST,
    ): "weights that went through float16 were expected to round as if they had not",
    **{(name, SECOND): _ONE_TOKEN for name in ("ct2-llama-sharded", "window-declared")},
    **{
        ("hf-gpt2-sharded", x): "two ranks were asked for and nothing was sharded, which is incomplete"
        for x in RELEASES
    },
    **{(name, x): _AS_A_VALUE for name in ("gelu-undeclared", "gelu-declared-in-float32") for x in RELEASES},
    **{("limits", x): "a faithful cell past a limit on quality is over-limit, and exits 1 as before" for x in RELEASES},
    ("gelu-declared-one-token", FIRST): _AS_A_VALUE,
    ("the-wrong-start-token", SECOND): "the start token is the declared drift's cause, as the first release had it",
}


@dataclass(frozen=True)
class ReleaseCase:
    name: str
    model: dict[str, Any]
    variants: dict[str, dict[str, Any]]
    inputs: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    flags: tuple[str, ...] = ()
    since: str = FIRST
    # A fault of tests/planted/catalogue.py, and the type that its folder is stored in. It is each variant's `path`.
    planted: tuple[str, str] | None = None


def known(verdict: str, **more: Any) -> dict[str, Any]:
    return {"xfail": {"verdict": verdict, "reason": "Known.", **more}}


def numbered(variant: dict[str, Any], key: str, tables: Any) -> dict[str, dict[str, Any]]:
    return {f"{key}{number}": variant | {key: table} for number, table in enumerate(tables)}


def _tasks_and_options() -> Iterator[ReleaseCase]:
    for name, model in MODELS.items():
        inputs = {"target_language": "de"} if name == "m2m" else {}
        variants = {"ct2": CT2 | BOTH, "hf": HF | {"dtypes": ["float32", "bfloat16"]}}
        yield ReleaseCase(name, model, variants, inputs, flags=("--strict",))
    for name in ("llama", "t5", "bert", "whisper"):
        stored = [{"quantization": dtype} for dtype in STORED]
        yield ReleaseCase(f"{name}-stored", MODELS[name], numbered(CT2 | BOTH, "convert", stored))
    for dtype in ("float16", "bfloat16", "int8", "int8_float32", "int8_float16", "int8_bfloat16"):
        convert = {"quantization": dtype, "load_as_float16": True}
        yield ReleaseCase(f"loaded-as-float16-{dtype}", LLAMA, {"x": CT2 | BOTH | {"convert": convert}})
    copying = [{"copy_files": ["tokenizer.json"]}, {"low_cpu_mem_usage": True}, {"load_as_float16": True}]
    yield ReleaseCase("converter-options", GPT2, numbered(CT2, "convert", copying))
    yield ReleaseCase("gemma-stored", GEMMA, numbered(CT2, "convert", [{"quantization": x} for x in STORED[:3]]))
    for name in ("llama", "t5"):
        yield ReleaseCase(f"{name}-decode", TEXT[name], numbered(CT2 | BOTH, "decode", NEUTRAL + STEERING))
    yield ReleaseCase("whisper-decode", WHISPER, numbered(CT2 | BOTH, "decode", [{"beam_size": 2}, {"patience": 2}]))
    yield ReleaseCase("hf-decode", LLAMA, numbered(HF, "decode", [{"num_beams": 2}, {"repetition_penalty": 1.5}]))
    loads = [{"inter_threads": 2}, {"intra_threads": 1, "max_queued_batches": 1}]
    yield ReleaseCase("load", T5, numbered(CT2 | BOTH, "load", loads) | {"hf": HF | {"load": {"use_cache": False}}})
    yield ReleaseCase("cut-input", T5, {"x": CT2 | {"decode": {"max_input_length": 100}}})
    yield ReleaseCase("end-token", LLAMA, {"x": CT2 | BOTH | {"decode": {"end_token": "</s>"}}})
    yield ReleaseCase("wrong-option", LLAMA, {"x": CT2 | {"decode": {"num_beams": 2}}})
    yield ReleaseCase("limits", LLAMA, {"x": CT2 | BOTH | {"limits": {"mean_kl": 1e-6}}})
    yield ReleaseCase("nothing-runs", LLAMA, {"x": CT2 | {"dtypes": "float16"}})


def _short_inputs() -> Iterator[ReleaseCase]:
    variants = {
        "plain": CT2 | BOTH,
        "int8": CT2 | BOTH | {"convert": {"quantization": "int8"}, "decode": NEUTRAL[0]},
        "hf": HF | {"dtypes": "bfloat16"},
    }
    for name in ("llama", "gpt2", "t5"):
        for label, inputs in {"short": SHORT, "one-token": ONE_TOKEN, "one-step": ONE_STEP}.items():
            yield ReleaseCase(f"{name}-{label}", TEXT[name], variants, inputs, flags=("--strict",))


def _ranks() -> Iterator[ReleaseCase]:
    two = ("--ranks", "2")
    yield ReleaseCase("hf-llama-sharded", LLAMA, {"x": HF | SHARDED | {"dtypes": ["float32", "bfloat16"]}}, flags=two)
    yield ReleaseCase("hf-t5-sharded", T5, {"x": HF | SHARDED}, SHORT, flags=two)
    yield ReleaseCase("hf-gpt2-sharded", GPT2, {"x": HF | SHARDED}, flags=two)
    yield ReleaseCase("ct2-llama-sharded", PLAIN, {"x": CT2 | BOTH | SHARDED}, SHORT, flags=two)
    yield ReleaseCase("ct2-t5-sharded", T5, {"x": CT2 | SHARDED}, flags=two)
    yield ReleaseCase("ct2-t5-declared", T5, {"x": CT2 | SHARDED | known("tp-drift", ranks=2)}, flags=two)


def _declared_faults() -> Iterator[ReleaseCase]:
    variant = CT2 | {"convert": {"quantization": "float16"}, "decode": {"max_batch_size": 2}}
    yield ReleaseCase("gelu-declared", GELU, {"x": variant | known("drift")}, SHORT, seed=7)
    yield ReleaseCase("gelu-declared-one-token", GELU, {"x": CT2 | BOTH | known("drift")}, ONE_TOKEN)
    yield ReleaseCase("gelu-declared-steered", GELU, numbered(CT2 | known("drift"), "decode", STEERING))
    yield ReleaseCase("gelu-declared-in-float32", GELU, {"x": CT2 | BOTH | known("drift", dtypes="float32")})
    yield ReleaseCase("gelu-undeclared", GELU, {"x": CT2 | BOTH})
    yield ReleaseCase("gelu-misdeclared", GELU, {"x": CT2 | known("mismatch")})
    yield ReleaseCase("mended", LLAMA, {"x": CT2 | known("drift")})
    yield ReleaseCase("other-version", LLAMA, {"x": CT2 | known("drift", versions={"ctranslate2": "<4"})})
    yield ReleaseCase("window-declared", WINDOWED, {"x": CT2 | BOTH | known("crash")}, SHORT)
    yield ReleaseCase("epsilon-declared", T5 | {"layer_norm_epsilon": 1e-5}, {"x": CT2 | known("drift")}, SHORT)
    planted = [
        ("a NaN weight", T5, "float32", "degenerate"),
        ("gate and up swapped", LLAMA, "int8", "drift"),
        ("the base chat model for its fine-tune", LLAMA, "float16", "drift"),
        ("one weight off by 0.01", LLAMA, "int8", "drift"),
        ("the wrong end token", LLAMA, "float32", "mismatch"),
        ("the wrong start token", T5, "float32", "drift"),
        ("the vocabulary shifted", T5, "float32", "mismatch"),
        ("the last layer missing", LLAMA, "float32", "drift"),
        ("no tokens suppressed", WHISPER, "float32", "mismatch"),
        ("BERT's positions shifted", BERT, "float32", "drift"),
    ]
    for fault, model, stored, verdict in planted:
        name = "-".join(fault.lower().replace("'", "").split())
        yield ReleaseCase(name, model, {"plain": CT2, "declared": CT2 | known(verdict)}, planted=(fault, stored))


def _backends() -> Iterator[ReleaseCase]:
    yield ReleaseCase("bare", LLAMA, {"x": {"backend": "bare_backend:Bare"}}, SHORT, flags=("--strict",))
    yield ReleaseCase("own-precision", LLAMA, {"x": {"backend": "rounding_backend:SixBits"}}, SHORT, since=SECOND)
    files = {kind: GGUF | BOTH | {"convert": {"quantization": kind}} for kind in ("Q8_0", "Q4_0")}
    files["F16"] = GGUF | {"dtypes": ["float32", "float16"], "convert": {"quantization": "F16"}}
    yield ReleaseCase("gguf-llama", PLAIN, files, SHORT, since=SECOND)
    yield ReleaseCase("gguf-gpt2", GPT2, {"x": files["Q4_0"] | {"load": {"cache_type_k": "f32"}}}, since=SECOND)
    yield ReleaseCase("gguf-declared", GELU, {"x": files["Q8_0"] | known("drift")}, since=SECOND)
    yield ReleaseCase("gguf-t5", T5, {"x": GGUF}, since=SECOND)
    for name in ("gpt2", "t5", "bert"):
        exports = {"plain": ONNX, "int8": ONNX | BOTH | {"convert": {"quantization": "int8"}}}
        yield ReleaseCase(f"onnx-{name}", MODELS[name], exports, SHORT, since=SECOND)
    half = ONNX | {"dtypes": "float16", "convert": {"quantization": "float16", "cache": False}}
    yield ReleaseCase("onnx-float16", GPT2, {"x": half}, since=SECOND)
    listed = known("tp-drift", probes=["batched", "random", "forward", "repeated", "greedy", "beam"])
    yield ReleaseCase("declared-probes", T5, {"x": CT2 | SHARDED | listed}, flags=("--ranks", "2"), since=SECOND)


CASES = [*_tasks_and_options(), *_short_inputs(), *_ranks(), *_declared_faults(), *_backends()]
