"""An artifact on the hub: a repository, or one file of it. Only what its engine reads is fetched."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import registry
from harness.case.hub_names import HubName, hub_name
from harness.engine import Engine, EngineOptions
from harness.reference.checkpoint_files import shards_of
from harness.support.disk import disk_shortfall
from harness.support.errors import HarnessError, ListedError
from harness.support.files import read_table
from harness.support.spelling import refusal, size
from harness.weights.schemes import known_scheme

_USUAL_TYPE = "Q4_K_M"  # the one that `latest` stands for


@dataclass(frozen=True)
class HubModel:
    name: HubName
    engine: Engine
    first: str  # the file that stands for it
    sizes: dict[str, int]  # of the files that it needs

    def fetch(self, options: EngineOptions) -> Path:
        from huggingface_hub import try_to_load_from_cache

        if not options.python and (lacking := self.engine.installation.lacks(options)):
            raise HarnessError(lacking)
        repository, revision = self.name.repository, self.name.revision
        new = sum(
            x for file, x in self.sizes.items() if not try_to_load_from_cache(repository, file, revision=revision)
        )
        if why := disk_shortfall(download=new):
            raise HarnessError(f"{self.name.with_file(self.first)} cannot be fetched. {why}")
        paths: dict[str, Path] = {}
        for file in sorted(self.sizes, key=lambda file: file != "config.json"):
            paths[file] = _download(self.name, file)
            is_a_checkpoint = file == "config.json" and self.engine.name == registry.REFERENCE
            if is_a_checkpoint and (scheme := known_scheme(read_table(paths[file]))):
                scheme.check_installed()
        return self.engine.path_of(paths[self.first])


def find_on_hub(text: str, how_to_ask: Callable[[str], str]) -> HubModel:
    """`how_to_ask` makes the line that chooses one of several models."""
    name = hub_name(text)
    assert name
    sizes = _files_of(name, text)
    models = [
        HubModel(name, engine, first, {x: sizes[x] for x in (*files, *_shards(name, first)) if x in sizes})
        for engine in registry.engines().values()
        for first, files in engine.models_among(list(sizes)).items()
    ]
    if len(chosen := _named_among(models, name)) == 1:
        return chosen[0]
    if not models:
        raise HarnessError(f"{name.repository} has no model that the harness can check.")
    problem = f"{text} has {len(chosen)} models" if chosen else f"{name.repository} has no {name.file or name.tag}"
    lines = [f"{how_to_ask(name.with_file(x.first))}  # {size(sum(x.sizes.values()))}" for x in chosen or models]
    raise ListedError(f"{problem}. Choose one:", lines)


def _named_among(models: list[HubModel], name: HubName) -> list[HubModel]:
    file = name.file or name.tag
    if not file or (name.tag == "latest" and len(models) == 1):
        return models
    if (exact := [x for x in models if x.first == file]) or name.file:
        return exact or [x for x in models if file in x.sizes or x.first.startswith(f"{file}/")]
    kind = re.escape(_USUAL_TYPE if name.tag == "latest" else name.tag)
    typed = [x for x in models if re.search(rf"(^|[-_./]){kind}([-./]|$)", x.first, re.I)]
    # Beside a plain Q4_K_M there may be a UD-Q4_K_M, which is asked for by that name.
    return [x for x in typed if not re.search(f"UD-{kind}", x.first, re.I)] or typed


def _shards(name: HubName, first: str) -> list[str]:
    """The files that a checkpoint's index lists, whatever their names."""
    if not first.endswith(".index.json"):
        return []
    return shards_of(_download(name, first).parent, Path(first).name.removesuffix(".index.json"))


def _download(name: HubName, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name.repository, file, revision=name.revision))
    except Exception as error:  # the hub's errors have no common base across its releases
        raise HarnessError(refusal(name.with_file(file), error)) from error


def _files_of(name: HubName, text: str) -> dict[str, int]:
    from huggingface_hub import HfApi, scan_cache_dir
    from huggingface_hub.utils import CacheNotFound

    try:
        listed = HfApi().list_repo_tree(name.repository, recursive=True, revision=name.revision)
        return {x.path: x.size for x in listed if hasattr(x, "size")}
    except Exception as error:
        problem = error
    try:
        revisions = [each for x in scan_cache_dir().repos if x.repo_id == name.repository for each in x.revisions]
    except CacheNotFound:
        revisions = []
    if not (cached := [x for x in revisions if (name.revision or "main") in (x.commit_hash, *x.refs)]):
        raise HarnessError(refusal(text, problem))
    return {str(x.file_path.relative_to(cached[0].snapshot_path)): x.size_on_disk for x in cached[0].files}
