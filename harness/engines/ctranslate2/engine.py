"""What the coordinator knows of CTranslate2."""

from __future__ import annotations

import importlib.metadata
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.engine import Engine
from harness.engines.ctranslate2 import contents
from harness.engines.ctranslate2.folder import read_folder
from harness.protocol import Loaded
from harness.trace.checksums import StoredTensor
from harness.trace.golden import Golden
from harness.wire.shape import CUDA_CONTEXT, LIGHT_PROCESS, Needs, Shape, bytes_of, undivided

if TYPE_CHECKING:
    from harness.case.schema import Variant

_FIRST_VARIANT = """\
# ct2: the reference converted to CTranslate2, as you would ship it.
[variants.ct2]
backend = "ctranslate2"
dtypes = ["float32", "int8"]   # float32 finds the smallest faults; add what production computes in
tensor_parallel = true         # also split it, with --ranks N; on the CPU where there are fewer GPUs
# path = "../my-conversion"    # check this folder, and not a fresh conversion"""


class CTranslate2Engine(Engine):
    """Workers import this too, so what only the coordinator has is imported where it is used."""

    title = "CTranslate2"
    package = "ctranslate2"
    variant_name = "ct2"
    dtypes = ("float32", "float16", "int8")
    backend = "harness.engines.ctranslate2.backend:CTranslate2"
    converter = "harness.engines.ctranslate2.converter:convert"
    explainer = "harness.engines.ctranslate2.explainer:CTranslate2Explainer"
    converter_imports = ("ctranslate2.converters",)
    file_options = ("vmap", "activation_scales")
    needs_torch = False
    rounds_at_load = True
    loads_twice = True
    own_mpi = True
    rehearsal_note = (
        "Rehearsed on the CPU: CTranslate2's own loading, splitting, layers and decoding ran under Open MPI. "
        "Its CUDA kernels, NCCL and half precision did not."
    )

    def check_variant(self, variant: Variant) -> None:
        super().check_variant(variant)
        if variant.tp_plan is not None:
            raise ValueError("CTranslate2 takes no `tp_plan`")

    def storing(self, dtype: str) -> dict[str, Any]:
        return {"quantization": dtype}

    def recognises(self, path: Path) -> bool:
        return (path / "model.bin").is_file()

    def check_artifact(self, path: Path) -> None:
        read_folder(path).vocabulary()

    def other_model(self, path: Path, golden: Golden) -> str:
        return contents.other_model(read_folder(path), golden.facts)

    def check_prompts(self, path: Path, golden: Golden) -> None:
        if golden.facts.task == "encoder-decoder":
            contents.refuse_empty_sources(read_folder(path), golden)

    def dtypes_for(self, path: Path, device: str) -> list[str]:
        stored = read_folder(path).stored
        if "int8" in stored:
            return ["float32", "int8"]
        halves = [dtype for dtype in stored if dtype.endswith("float16") and device == "cuda"]
        return ["float32", *halves[:1]]

    def contents(self, path: Path) -> Loaded:
        return contents.contents(read_folder(path))

    def has_copied_tokenizer(self, path: Path) -> bool:
        return (path / "tokenizer.json").exists() and read_folder(path).task != "speech"  # the audit has Whisper's

    def non_finite(self, path: Path) -> dict[str, int]:
        return read_folder(path).non_finite()

    def stored_tensors(self, path: Path, variant: Variant) -> list[StoredTensor] | None:
        # SmoothQuant moves factors between tensors before it rounds them.
        return None if "activation_scales" in variant.convert else read_folder(path).weights()

    def is_mixed(self, path: Path) -> bool:
        return read_folder(path).is_mixed

    def obstacle(self, shape: Shape, variant: Variant, ranks: int) -> str:
        counts = {
            "heads": shape.heads,
            "key/value heads": shape.kv_heads,  # which the engine divides unchecked
            "hidden units": shape.width,
            "feed-forward units": shape.ffn,
        }
        return undivided(counts, ranks)

    def needs(self, shape: Shape, variant: Variant, dtype: str, ranks: int, device: str) -> Needs:
        held = shape.held(ranks, lambda name: ".*." in name)
        weights = held * bytes_of(dtype)
        # It reads the weights as they are stored, and converts them once they are all in.
        staged = weights if variant.path else max(weights, held * bytes_of(self.stored_dtype(shape, variant)))
        if device == "cuda":
            return Needs(LIGHT_PROCESS + CUDA_CONTEXT + staged, CUDA_CONTEXT + weights)
        return Needs(LIGHT_PROCESS + (max(staged, 2 * weights) if _packs_weights(variant) else staged))

    def stored_dtype(self, shape: Shape, variant: Variant) -> str:
        return str(variant.convert.get("quantization") or shape.checkpoint_dtype)

    def cannot_rehearse(self, dtype: str, ranks: int) -> str:
        from harness.engines.ctranslate2 import rehearsal

        if dtype not in rehearsal.DTYPES:
            return f"{dtype} needs {ranks} GPUs: a rehearsal computes in float32 and int8 only"
        return rehearsal.obstacle()

    def sharding_variables(self, *, rehearsed: bool) -> dict[str, str]:
        from harness.engines.ctranslate2 import rehearsal, stand_in

        # On GPUs the library only counts what each rank holds, and the cell can run without it.
        return {stand_in.VARIABLE: str(rehearsal.build())} if rehearsed or not rehearsal.obstacle() else {}

    def cuda_requirements(self, versions: Mapping[str, str]) -> list[str]:
        release = _release(versions[self.package])
        cuda = "cu11" if release < (4,) else "cu12"
        requirements = [f"nvidia-cublas-{cuda}"]
        if release < (4, 6, 3):
            requirements.append(f"nvidia-cudnn-{cuda}=={8 if release < (4, 5) else 9}.*")
        if release >= (4, 1):
            requirements.append("nvidia-nccl-cu12")
        return requirements

    def known_faults(self, version: str) -> Iterator[str]:
        from packaging.specifiers import SpecifierSet

        for fault in tomllib.loads(Path(__file__).with_name("gpu_faults.toml").read_text())["faults"]:
            if version in SpecifierSet(fault["versions"]):
                yield f"ctranslate2 {version} has a known GPU fault: {fault['note']} ({fault['link']})."

    def first_variant(self, shape: Shape) -> str:
        return _FIRST_VARIANT


def cpu_is_intel() -> bool:
    return "GenuineIntel" in Path("/proc/cpuinfo").read_text()


def _release(version: str) -> tuple[int, ...]:
    from packaging.version import Version

    return Version(version).release


def _packs_weights(variant: Variant) -> bool:
    """From 4.8.0, CTranslate2 repacks the weights for MKL, and holds both copies until the last is done."""
    installed = [found.version for found in importlib.metadata.distributions(name="ctranslate2")]
    if variant.python or not installed or _release(installed[0]) < (4, 8):
        return False
    env, on = os.environ | variant.env, ("1", "true", "TRUE")
    mkl = env["CT2_USE_MKL"] in on if env.get("CT2_USE_MKL") else cpu_is_intel()
    return mkl and env.get("CT2_PACKED_GEMM", "1") in on
