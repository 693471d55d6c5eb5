"""The files that hold a checkpoint's weights."""

from pathlib import Path

from harness.support.files import read_json

WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def weight_files(folder: Path) -> list[Path]:
    """It is empty where any of them is missing."""
    for name in WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        shards = [folder / shard for shard in shards_of(folder, name)]
        if shards and all(shard.is_file() for shard in shards):
            return shards
    return []


def shards_of(folder: Path, name: str) -> list[str]:
    """The files that a sharded checkpoint's index lists. They may have any names."""
    index = folder / f"{name}.index.json"
    return sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else []
