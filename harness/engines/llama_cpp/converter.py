"""Converts a reference with llama.cpp's own script, and quantizes it with its own library."""

import contextlib
import logging
import os
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

import safetensors.torch

from harness.core.failures import describe_error
from harness.engines.llama_cpp import binding
from harness.engines.llama_cpp.file import CONTROL, NORMAL, STALE_BUFFERS
from harness.images.prompts import VISION
from harness.protocol import Unsupported
from harness.support.errors import HarnessError
from harness.support.files import read_json
from harness.weights.finite import stored_in
from harness.weights.schemes import known_scheme

_OF_TOWERS = ("F32", "F16", "BF16", "Q8_0")
_WRITTEN_BY_THE_SCRIPT = ("F32", "F16", "BF16", "F8_E4M3")  # the last is kept from a checkpoint in FP8


def convert(source: Path, destination: Path, options: dict[str, Any]) -> None:
    path = Path(os.environ[binding.CONVERTER_SCRIPT])
    sys.path.insert(0, str(path.parent))
    script = runpy.run_path(str(path))  # before anything imports gguf: it needs the one that lies beside it
    kind = str(options.get("quantization", "F32")).upper()
    file_types = [x for x in script["gguf"].LlamaFileType if x.name.startswith(("ALL_", "MOSTLY_"))]
    types = {x.name.partition("_")[2]: x for x in file_types}
    if kind not in types:
        raise HarnessError(f"llama.cpp has no quantization {kind!r}. Choose from: {', '.join(types)}.")
    if kind == "F8_E4M3" and not ((scheme := known_scheme(source)) and scheme.name == "FP8"):
        raise HarnessError("llama.cpp makes F8_E4M3 only of a checkpoint that is in FP8 already.")
    destination.mkdir()
    result, source = destination / "model.gguf", _without_stale_buffers(source, destination.parent / "checkpoint")
    # The quantizer refuses experts that come in MXFP4. The script keeps them so.
    is_packed = (read_json(source / "config.json").get("quantization_config") or {}).get("quant_method") == "mxfp4"
    if kind in _WRITTEN_BY_THE_SCRIPT or (is_packed and kind in ("Q8_0", "MXFP4_MOE")):
        kind = kind.replace("MXFP4_MOE", "Q8_0")
        _write(script, source, result, kind)
    else:
        _write(script, source, whole := destination / "whole", _narrowest_exact_type(source))
        binding.quantize(whole, result, types[kind], len(os.sched_getaffinity(0)))
        whole.unlink()
    if VISION in read_json(source / "config.json") and any(source.glob("*processor_config.json")):
        with contextlib.suppress(Unsupported):  # the text model is then checked alone, and the result says so
            _write(script, source, destination / "mmproj.gguf", kind if kind in _OF_TOWERS else "F16", "--mmproj")


def _narrowest_exact_type(source: Path) -> str:
    kinds = {kind for file in source.glob("*.safetensors") for _, kind, _ in stored_in(file)}
    return kinds.pop() if kinds in ({"F16"}, {"BF16"}) else "F32"


def _without_stale_buffers(source: Path, copy: Path) -> Path:
    """Old GPT-2 checkpoints store their causal mask. transformers passes over it, and the converter refuses it."""
    if not (weights := source / "model.safetensors").exists():
        return source
    with safetensors.safe_open(weights, "pt") as file:
        kept = [name for name in file.keys() if not name.endswith(STALE_BUFFERS)]  # noqa: SIM118
        if len(kept) == len(file.keys()):
            return source
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
        safetensors.torch.save_file({name: file.get_tensor(name) for name in kept}, copy / weights.name)
    return copy


def _write(script: dict[str, Any], source: Path, result: Path, kind: str, *flags: str) -> None:
    tokenizer = source / "tokenizer.json"
    if tokenizer.exists() and read_json(tokenizer)["model"].get("type") == "WordLevel":
        _accept_a_seeded_model(script["ModelBase"], source)
    logging.disable(logging.INFO)
    sys.argv = ["convert", str(source), "--outfile", str(result), "--outtype", kind.lower().replace("f8_e4m3", "auto")]
    sys.argv += flags
    try:
        script["main"]()
    except SystemExit as error:
        raise Unsupported("the converter refuses it: it does not know this architecture") from error
    except (NotImplementedError, ValueError) as error:
        if isinstance(error, NotImplementedError) or "Can not map tensor" in str(error):
            raise Unsupported(f"the converter refuses it: {describe_error(error)}") from error
        raise


def _accept_a_seeded_model(model_class: Any, folder: Path) -> None:
    """The converter refuses a tokenizer that it has not seen, and a seeded model's is made up."""
    ids, roles = read_json(folder / "tokenizer.json")["model"]["vocab"], read_json(folder / "tokenizer_config.json")
    tokens, write = sorted(ids, key=ids.get), model_class.write

    def write_vocabulary(writer: Any) -> None:
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([CONTROL if token in roles.values() else NORMAL for token in tokens])
        for role in ("bos", "eos", "unk", "pad"):
            getattr(writer, f"add_{role}_token_id")(ids[roles[f"{role}_token"]])

    def write_seeded(self: Any) -> None:
        self.set_vocab = lambda: write_vocabulary(self.gguf_writer)
        if token_types := self.hparams.get("type_vocab_size"):
            self.gguf_writer.add_token_type_count(token_types)
        self.hparams.setdefault("n_ctx", self.hparams.get("n_positions"))  # published GPT-2 configs have both
        write(self)

    model_class.write = write_seeded
