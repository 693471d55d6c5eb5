"""The first layers of a model and of its artifact, for a graph link whose whole float32 weights would not fit."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.artifact import Artifact
from harness.report.model import CellResult, Unexamined
from harness.runner.prepare import Prepared
from harness.runner.reference import Reference
from harness.runner.targets import UsersArtifact
from harness.support import cache
from harness.support.files import read_json, stamp, write_json
from harness.wire.shape import LAYER_COUNTS, Shape


class CutReference(Reference):
    """The same checkpoint, under a config with fewer layers."""

    def __init__(self, whole: Reference, layers: int) -> None:
        super().__init__(replace(whole.case, has_file=False), whole.pool, whole.settings, miniature=whole.miniature)
        self._whole, self._layers = whole, layers
        self.fingerprint = whole.fingerprint | {"layers": str(layers)}

    @property
    def label(self) -> str:
        return f"{super().label} (first {self._layers} layers)"

    async def shape(self) -> Shape:
        return (await self._whole.shape()).cut_down(self._layers)

    async def folder(self) -> Path:
        source = (await self._whole.folder()).resolve()
        if not cache.has(path := cache.result("cut", self.fingerprint, str(source))):
            with cache.work_folder() as folder:
                write_json(folder / "model/config.json", _with_layers(read_json(source / "config.json"), self._layers))
                for file in (file for file in source.iterdir() if file.name != "config.json"):
                    (folder / "model" / file.name).symlink_to(file)
                cache.publish(folder / "model", path)
        self.path = path
        return path


async def cut_down(prepared: Prepared, variant: str, artifact: Artifact, layers: int) -> Prepared:
    """The variant's cut-down cells, as a case of their own."""
    own = prepared.targets[variant].variant
    if not cache.has(path := cache.result("cut", str(artifact.path), stamp(artifact.files()), layers)):
        assert own.engine.cutter
        with cache.work_folder() as folder:
            await asyncio.to_thread(own.engine.cutter, artifact.path, layers, folder / "model")
            cache.publish(folder / "model", path)
    await prepared.reference.folder()  # which completes its fingerprint
    reference = CutReference(prepared.reference, layers)
    await reference.folder()
    return replace(
        prepared.with_reference(reference),
        targets={variant: UsersArtifact(own.model_copy(update={"path": str(path)}))},
        plan=[replace(x, layers=0) for x in prepared.plan if x.cell.variant == variant and x.layers],
    )


def of_the_first_layers(result: CellResult, seen: int, layers: int) -> CellResult:
    """Says what the cell saw. How far its output is from the reference's says nothing of the whole model."""
    result.kl = result.changed_tokens = result.quality = None
    result.notes.append(f"The graph link saw layers 0 to {seen - 1} of {layers}, and the output layer.")
    why = "the whole model in float32 does not fit in memory"
    if result.ran:
        result.not_examined.append(Unexamined(item=f"layers {seen} to {layers - 1} in float32", reason=why))
    return result


def _with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    counts = {key: config[key] for key in LAYER_COUNTS if isinstance(config.get(key), int)}
    cut: dict[str, Any] = {key: _with_layers(value, layers) for key, value in config.items() if isinstance(value, dict)}
    for key, value in config.items():
        if isinstance(value, list) and "layer" in key and len(value) in counts.values():
            cut[key] = value[:layers]
    return config | cut | {key: min(count, layers) for key, count in counts.items()}
