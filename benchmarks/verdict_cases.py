"""Case files as users write them, with the options and declared faults that the manual shows.

`benchmarks.verdicts` holds their verdicts to the stored ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tests.models import BART, BERT, GPT2, LLAMA, M2M, T5, WHISPER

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


@dataclass(frozen=True)
class VerdictCase:
    name: str
    model: dict[str, Any]
    variants: dict[str, dict[str, Any]]
    inputs: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    ranks: int = 1
    strict: bool = False
    # A fault of tests/planted/catalogue.py, and the type that its folder is stored in. It is each variant's `path`.
    planted: tuple[str, str] | None = None


def known(verdict: str, **more: Any) -> dict[str, Any]:
    return {"xfail": {"verdict": verdict, "reason": "Known.", **more}}


def numbered(variant: dict[str, Any], key: str, tables: Any) -> dict[str, dict[str, Any]]:
    return {f"{key}{number}": variant | {key: table} for number, table in enumerate(tables)}


def _tasks_and_options() -> Iterator[VerdictCase]:
    for name, model in MODELS.items():
        inputs = {"target_language": "de"} if name == "m2m" else {}
        variants = {"ct2": CT2 | BOTH, "hf": HF | {"dtypes": ["float32", "bfloat16"]}}
        yield VerdictCase(name, model, variants, inputs, strict=True)
    for name in ("llama", "t5", "bert", "whisper"):
        stored = [{"quantization": dtype} for dtype in STORED]
        yield VerdictCase(f"{name}-stored", MODELS[name], numbered(CT2 | BOTH, "convert", stored))
    for dtype in ("float16", "bfloat16", "int8", "int8_float32", "int8_float16", "int8_bfloat16"):
        convert = {"quantization": dtype, "load_as_float16": True}
        yield VerdictCase(f"loaded-as-float16-{dtype}", LLAMA, {"x": CT2 | BOTH | {"convert": convert}})
    copying = [{"copy_files": ["tokenizer.json"]}, {"low_cpu_mem_usage": True}, {"load_as_float16": True}]
    yield VerdictCase("converter-options", GPT2, numbered(CT2, "convert", copying))
    yield VerdictCase("gemma-stored", GEMMA, numbered(CT2, "convert", [{"quantization": x} for x in STORED[:3]]))
    for name in ("llama", "t5"):
        yield VerdictCase(f"{name}-decode", TEXT[name], numbered(CT2 | BOTH, "decode", NEUTRAL + STEERING))
    yield VerdictCase("whisper-decode", WHISPER, numbered(CT2 | BOTH, "decode", [{"beam_size": 2}, {"patience": 2}]))
    yield VerdictCase("hf-decode", LLAMA, numbered(HF, "decode", [{"num_beams": 2}, {"repetition_penalty": 1.5}]))
    loads = [{"inter_threads": 2}, {"intra_threads": 1, "max_queued_batches": 1}]
    yield VerdictCase("load", T5, numbered(CT2 | BOTH, "load", loads) | {"hf": HF | {"load": {"use_cache": False}}})
    yield VerdictCase("cut-input", T5, {"x": CT2 | {"decode": {"max_input_length": 100}}})
    yield VerdictCase("end-token", LLAMA, {"x": CT2 | BOTH | {"decode": {"end_token": "</s>"}}})
    yield VerdictCase("wrong-option", LLAMA, {"x": CT2 | {"decode": {"num_beams": 2}}})
    yield VerdictCase("limits", LLAMA, {"x": CT2 | BOTH | {"limits": {"mean_kl": 1e-6}}})
    yield VerdictCase("nothing-runs", LLAMA, {"x": CT2 | {"dtypes": "float16"}})


def _short_inputs() -> Iterator[VerdictCase]:
    variants = {
        "plain": CT2 | BOTH,
        "int8": CT2 | BOTH | {"convert": {"quantization": "int8"}, "decode": NEUTRAL[0]},
        "hf": HF | {"dtypes": "bfloat16"},
    }
    for name in ("llama", "gpt2", "t5"):
        for label, inputs in {"short": SHORT, "one-token": ONE_TOKEN, "one-step": ONE_STEP}.items():
            yield VerdictCase(f"{name}-{label}", TEXT[name], variants, inputs, strict=True)


def _ranks() -> Iterator[VerdictCase]:
    yield VerdictCase("hf-llama-sharded", LLAMA, {"x": HF | SHARDED | {"dtypes": ["float32", "bfloat16"]}}, ranks=2)
    yield VerdictCase("hf-t5-sharded", T5, {"x": HF | SHARDED}, SHORT, ranks=2)
    yield VerdictCase("hf-gpt2-sharded", GPT2, {"x": HF | SHARDED}, ranks=2)
    yield VerdictCase("ct2-llama-sharded", PLAIN, {"x": CT2 | BOTH | SHARDED}, SHORT, ranks=2)
    yield VerdictCase("ct2-t5-sharded", T5, {"x": CT2 | SHARDED}, ranks=2)
    yield VerdictCase("ct2-t5-declared", T5, {"x": CT2 | SHARDED | known("tp-drift", ranks=2)}, ranks=2)


def _declared_faults() -> Iterator[VerdictCase]:
    variant = CT2 | {"convert": {"quantization": "float16"}, "decode": {"max_batch_size": 2}}
    yield VerdictCase("gelu-declared", GELU, {"x": variant | known("drift")}, SHORT, seed=7)
    yield VerdictCase("gelu-declared-one-token", GELU, {"x": CT2 | BOTH | known("drift")}, ONE_TOKEN)
    yield VerdictCase("gelu-declared-steered", GELU, numbered(CT2 | known("drift"), "decode", STEERING))
    yield VerdictCase("gelu-declared-in-float32", GELU, {"x": CT2 | BOTH | known("drift", dtypes="float32")})
    yield VerdictCase("gelu-undeclared", GELU, {"x": CT2 | BOTH})
    yield VerdictCase("gelu-misdeclared", GELU, {"x": CT2 | known("mismatch")})
    yield VerdictCase("fixed", LLAMA, {"x": CT2 | known("drift")})
    yield VerdictCase("other-version", LLAMA, {"x": CT2 | known("drift", versions={"ctranslate2": "<4"})})
    yield VerdictCase("window-declared", WINDOWED, {"x": CT2 | BOTH | known("crash")}, SHORT)
    yield VerdictCase("epsilon-declared", T5 | {"layer_norm_epsilon": 1e-5}, {"x": CT2 | known("drift")}, SHORT)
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
        yield VerdictCase(name, model, {"plain": CT2, "declared": CT2 | known(verdict)}, planted=(fault, stored))


def _backends() -> Iterator[VerdictCase]:
    yield VerdictCase("bare", LLAMA, {"x": {"backend": "bare_backend:Bare"}}, SHORT, strict=True)
    yield VerdictCase("own-precision", LLAMA, {"x": {"backend": "rounding_backend:SixBits"}}, SHORT)
    files = {kind: GGUF | BOTH | {"convert": {"quantization": kind}} for kind in ("Q8_0", "Q4_0")}
    files["F16"] = GGUF | {"dtypes": ["float32", "float16"], "convert": {"quantization": "F16"}}
    yield VerdictCase("gguf-llama", PLAIN, files, SHORT)
    yield VerdictCase("gguf-gpt2", GPT2, {"x": files["Q4_0"] | {"load": {"cache_type_k": "f32"}}})
    yield VerdictCase("gguf-declared", GELU, {"x": files["Q8_0"] | known("drift")})
    yield VerdictCase("gguf-t5", T5, {"x": GGUF})
    for name in ("gpt2", "t5", "bert"):
        exports = {"plain": ONNX, "int8": ONNX | BOTH | {"convert": {"quantization": "int8"}}}
        yield VerdictCase(f"onnx-{name}", MODELS[name], exports, SHORT)
    half = ONNX | {"dtypes": "float16", "convert": {"quantization": "float16", "cache": False}}
    yield VerdictCase("onnx-float16", GPT2, {"x": half})
    listed = known("tp-drift", probes=["batched", "random", "forward", "repeated", "greedy", "beam"])
    yield VerdictCase("declared-probes", T5, {"x": CT2 | SHARDED | listed}, ranks=2)


CASES = [*_tasks_and_options(), *_short_inputs(), *_ranks(), *_declared_faults(), *_backends()]
