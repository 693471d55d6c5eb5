"""An artifact on the hub: a repository, or one file of it. Only what its engine reads is fetched."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import registry
from harness.case.case import HUB_NAME
from harness.engine import Engine, EngineOptions
from harness.support.disk import disk_shortfall
from harness.support.errors import HarnessError, ListedError
from harness.support.files import read_table
from harness.support.spelling import refusal, size
from harness.weights.schemes import known_scheme


@dataclass(frozen=True)
class HubModel:
    repository: str
    engine: Engine
    first: str  # the file that stands for it
    sizes: dict[str, int]  # of the files that it needs

    def fetch(self, options: EngineOptions) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if not options.python and (lacking := self.engine.installation.lacks(options)):
            raise HarnessError(lacking)
        new = sum(x for name, x in self.sizes.items() if not try_to_load_from_cache(self.repository, name))
        if why := disk_shortfall(download=new):
            raise HarnessError(f"{self.repository}/{self.first} cannot be fetched. {why}")
        paths: dict[str, Path] = {}
        for name in sorted(self.sizes, key=lambda name: name != "config.json"):
            try:
                paths[name] = Path(hf_hub_download(self.repository, name))
            except Exception as error:  # the hub's errors have no common base across its releases
                raise HarnessError(refusal(f"{self.repository}/{name}", error)) from error
            is_a_checkpoint = name == "config.json" and self.engine.name == registry.REFERENCE
            if is_a_checkpoint and (scheme := known_scheme(read_table(paths[name]))):
                scheme.check_installed()
        return self.engine.path_of(paths[self.first])


def find_on_hub(name: str, how_to_ask: Callable[[str], str]) -> HubModel:
    """`how_to_ask` makes the line that chooses one of several models."""
    parts = HUB_NAME.fullmatch(name)
    assert parts
    repository, sizes = parts["repository"], _files_of(parts["repository"], name)
    models = [
        HubModel(repository, engine, first, {file: sizes[file] for file in files if file in sizes})
        for engine in registry.engines().values()
        for first, files in engine.models_among(list(sizes)).items()
    ]
    chosen = models
    if file := (parts["file"] or "").rstrip("/"):
        chosen = [x for x in models if x.first == file] or [
            x for x in models if file in x.sizes or x.first.startswith(f"{file}/")
        ]
    elif parts["type"]:
        chosen = [x for x in models if re.search(rf"(^|[-_./]){re.escape(parts['type'])}([-./]|$)", x.first, re.I)]
    if len(chosen) == 1:
        return chosen[0]
    if not models:
        raise HarnessError(f"{repository} has no model that the harness can check.")
    problem = f"{name} has {len(chosen)} models" if chosen else f"{repository} has no {file or parts['type']}"
    lines = [f"{how_to_ask(f'{repository}/{x.first}')}  # {size(sum(x.sizes.values()))}" for x in chosen or models]
    raise ListedError(f"{problem}. Choose one:", lines)


def _files_of(repository: str, name: str) -> dict[str, int]:
    from huggingface_hub import HfApi, scan_cache_dir
    from huggingface_hub.utils import CacheNotFound

    try:
        return {x.path: x.size for x in HfApi().list_repo_tree(repository, recursive=True) if hasattr(x, "size")}
    except Exception as error:
        problem = error
    try:
        cached = [x.refs["main"] for x in scan_cache_dir().repos if x.repo_id == repository and "main" in x.refs]
    except CacheNotFound:
        cached = []
    if not cached:
        raise HarnessError(refusal(name, problem))
    return {str(x.file_path.relative_to(cached[0].snapshot_path)): x.size_on_disk for x in cached[0].files}
