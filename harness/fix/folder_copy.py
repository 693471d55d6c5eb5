"""A copy of a folder, with some of its files replaced, removed or patched."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_NOT_THE_MODELS = (".git", ".cache", "reports")


class FolderCopy:
    """Nothing is written until `write`. A name is relative to the folder."""

    def __init__(self, root: Path, files: Iterable[Path] | None = None) -> None:
        """`files` are those to copy, and by default all."""
        self.root = root
        self._contents: dict[Path, Path | bytes] = {x.relative_to(root): x for x in _within(files or root.iterdir())}
        self._patches: dict[Path, dict[int, bytes]] = {}

    def has(self, file: Path) -> bool:
        """Whether the copy has a file in the place of this one of the original's."""
        return file.relative_to(self.root) in self._contents

    def put(self, name: Path | str, source: Path | bytes) -> None:
        """`source` is a file's content, or a file or folder to copy."""
        self.remove(name)
        if isinstance(source, bytes):
            self._contents[Path(name)] = source
        else:
            self._contents |= {name / file.relative_to(source): file for file in _within([source])}

    def put_json(self, name: Path | str, value: Any) -> None:
        self.put(name, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())

    def remove(self, name: Path | str) -> None:
        self._contents = {path: x for path, x in self._contents.items() if not path.is_relative_to(name)}

    def patch(self, name: str, offset: int, content: bytes) -> None:
        self._patches.setdefault(Path(name), {})[offset] = content

    def write(self, destination: Path, *, links: bool) -> None:
        for name, source in self._contents.items():
            (path := destination / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, bytes):
                path.write_bytes(source)
            elif not source.exists():  # a link that leads nowhere
                path.symlink_to(source.readlink())
            elif links and name not in self._patches:
                path.symlink_to(source.resolve())
            else:
                shutil.copyfile(source, path)
            for offset, content in self._patches.get(name, {}).items():
                with path.open("r+b") as file:
                    file.seek(offset)
                    file.write(content)
            if isinstance(source, Path) and not path.is_symlink():
                shutil.copymode(source, path)


def _within(paths: Iterable[Path]) -> Iterator[Path]:
    for path in (path for path in paths if path.name not in _NOT_THE_MODELS):
        yield from _within(sorted(path.iterdir())) if path.is_dir() else [path]
