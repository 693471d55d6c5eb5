"""Writes a folder with only the first layers of another. The engine counts layers by their tensors."""

import re
import struct
from pathlib import Path

from harness.engines.ctranslate2.folder import read_folder

_CHUNK = 1 << 26


def cut_down(source: Path, layers: int, destination: Path) -> None:
    folder = read_folder(source)
    # An alias may name a tensor of a layer that goes, and then becomes a tensor itself.
    kept = {name: name for name in folder.tensors if _is_kept(name, layers)}
    named = {alias: name for alias, name in folder.aliases.items() if _is_kept(alias, layers)}
    aliases = {alias: name for alias, name in named.items() if name in kept}
    kept |= {alias: name for alias, name in named.items() if alias not in aliases}
    destination.mkdir()
    for path in source.resolve().iterdir():
        if path.name != "model.bin":
            (destination / path.name).symlink_to(path)
    with (source / "model.bin").open("rb") as old, (destination / "model.bin").open("wb") as new:
        new.write(old.read(4 + len(_text(folder.spec)) + 4) + struct.pack("<I", len(kept)))
        for name, stored in kept.items():
            tensor = folder.tensors[stored]
            heading = 1 + 4 * len(tensor.shape) + 1 + 4  # its rank, shape, type and size
            old.seek(tensor.offset - heading)
            new.write(_text(name) + old.read(heading))
            new.writelines(old.read(min(_CHUNK, left)) for left in range(tensor.size, 0, -_CHUNK))
        new.write(struct.pack("<I", len(aliases)) + b"".join(_text(x) + _text(y) for x, y in aliases.items()))


def _is_kept(name: str, layers: int) -> bool:
    layer = re.search(r"/layer_(\d+)/", name)
    return not layer or int(layer[1]) < layers


def _text(text: str) -> bytes:
    return struct.pack("<H", len(text.encode()) + 1) + text.encode() + b"\0"
