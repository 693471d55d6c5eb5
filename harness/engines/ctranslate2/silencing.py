"""A copy of a folder in which single modules can be switched off, for `explain`."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.engines.ctranslate2.folder import read_folder
from harness.explain.observations import Part, Stage
from harness.protocol import Unsupported

_LAST_MATRIX = {
    Part.ATTENTION: "self_attention/linear_1",
    Part.CROSS: "attention/linear_2",
    Part.FEED_FORWARD: "ffn/linear_1",
}


class SilencedFolder:
    def __init__(self, source: Path, path: Path) -> None:
        self._folder, self.path, self._zeroed = read_folder(source), path, set[str]()
        path.mkdir()
        for file in source.resolve().iterdir():
            shutil.copyfile(file, path / file.name) if file.name == "model.bin" else (path / file.name).symlink_to(file)

    def switch_off(self, stages: Sequence[Stage]) -> None:
        """All others are switched on."""
        zeroed = {name for stage in stages for name in self._tensors_of(stage)}
        with (self.path / "model.bin").open("r+b") as file:
            for name in zeroed ^ self._zeroed:
                file.seek((tensor := self._folder.tensors[name]).offset)
                file.write(bytes(tensor.size) if name in zeroed else self._folder.content(name).tobytes())
        self._zeroed = zeroed

    def _tensors_of(self, stage: Stage) -> list[str]:
        folder = self._folder
        module = f"{stage.side or folder.task}/layer_{stage.layer}/{_LAST_MATRIX[stage.part]}"
        names = [folder.aliases.get(name, name) for name in (f"{module}/weight", f"{module}/bias")]
        if names[0] not in folder.tensors:
            raise Unsupported(f"the folder has no {names[0]}")
        names = [name for name in names if name in folder.tensors and folder.content(name).any()]
        if not set(names).isdisjoint(folder.aliases.values()):
            raise Unsupported("its layers share their weights")
        return names
