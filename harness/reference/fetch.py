"""Finds a reference on disk or on the hub, and takes its fingerprint."""

import contextlib
import glob
import hashlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.core.failures import is_disk_full
from harness.core.step import Context, step
from harness.golden.declared import NAMED_TEMPLATES, PROCESSOR_FILES, modules_in
from harness.protocol import Unsupported
from harness.reference.checkpoint_files import WEIGHTS, shards_of, weight_files
from harness.support import trust
from harness.support.errors import HarnessError
from harness.support.files import digest, read_json, read_table, refuse_impostor, write_json
from harness.support.spelling import refusal
from harness.tokenizer.rules import TOKENIZER_JSON, has_more_than, shares_a_vocabulary, was_resaved, with_rules_of
from harness.weights.finite import half_precision_of

_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.spm", "chat_template.jinja", f"{NAMED_TEMPLATES}/*.jinja"),
)
_CONFIGS = ("config.json", "generation_config.json")
_OF_EMBEDDERS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_SMALL = (*_CONFIGS, "adapter_config.json", *PROCESSOR_FILES, *_OF_EMBEDDERS, *_TOKENIZER)
IMAGE_PROCESSOR = "image processor"  # a part of the fingerprint
_ADAPTER = "adapter_config.json"
_TARGET_VOCABULARY = "target_vocab.json"  # Marian's, where the two languages do not share one
_POINTER_BYTES = 1024
# These say where and with what a config was saved, not what the model is.
_INCIDENTAL = ("transformers_version", "_name_or_path", "_commit_hash", "_from_model_config")


@dataclass(frozen=True, kw_only=True)
class Fetch:
    model: str
    local: bool
    revision: str | None
    weights: bool
    digests: str  # a folder that remembers files' hashes
    assembled: str  # how the path starts of a model that is put together, with another tokenizer or an adapter
    tokenizer: str | None = None


@dataclass(frozen=True)
class Fetched:
    path: str
    revision: str | None
    fingerprint: dict[str, str]
    assembled: bool = False  # from several sources, in the cache
    base: str | None = None  # the folder of the model that an adapter was merged into


@step
def fetch(context: Context, job: Fetch) -> Fetched:
    """Downloads the weights only if asked. Raises `Unsupported` where the hub does not give them."""
    context.progress("fetching")
    found = _model(context, job)
    if job.tokenizer:
        base, own = _folder(job.tokenizer, None, _TOKENIZER), Path(found.path)
        if shares_a_vocabulary(own, base) and has_more_than(own, base):
            rules = _file_digest(base / TOKENIZER_JSON, Path(job.digests), context)
            fingerprint = found.fingerprint | {"tokenizer": digest([found.fingerprint["tokenizer"], rules])}
            return _with_rules_of(base, replace(found, fingerprint=fingerprint), context, job)
        found = _with_tokenizer(found, base, context, job)
    return found


def _folder(model: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    return Path(model) if Path(model).is_dir() else _download(model, revision, patterns)


def _model(context: Context, job: Fetch) -> Fetched:
    code = ("*.py",) if trust.remote_code else ()
    folder = Path(job.model) if job.local else _download(job.model, job.revision, (*_SMALL, _TARGET_VOCABULARY, *code))
    if (folder / _ADAPTER).exists():
        return _merged(folder, context, job)
    if not (folder / "config.json").is_file():
        raise HarnessError(f"{job.model} has no config.json, so it is not a Hugging Face model.")
    modules = [path for path, kind in modules_in(folder).items() if kind in ("Pooling", "Dense")]
    if not job.local and not all((folder / path).exists() for path in modules):
        with contextlib.suppress(Unsupported):  # the head then says that a module is missing
            _download(job.model, folder.name, tuple(f"{path}/*" for path in modules))
    for name in WEIGHTS:
        if job.weights and not job.local and not weight_files(folder):
            _download(job.model, folder.name, (name, f"{name}.index.json"))
            if not (folder / name).is_file() and (shards := shards_of(folder, name)):
                _download(job.model, folder.name, tuple(map(glob.escape, shards)))
    files = weight_files(folder)
    if job.weights and not files:
        raise HarnessError(
            f"{job.model} lacks its weights: model.safetensors, pytorch_model.bin, or a shard. "
            "If it is a conversion, the reference is the model that it was made from."
        )

    try:
        for file in files:
            if file.suffix == ".safetensors" or file.stat().st_size < _POINTER_BYTES:  # a pytorch_model.bin is a zip
                refuse_impostor(file)
    except HarnessError:
        if job.weights:
            raise
        files = []  # a checkout without Git LFS, where a golden may be enough

    def hashes(paths: list[Path], share_done: Callable[[float], None] = lambda _: None) -> str:
        digests = []
        for path in paths:
            digests.append(_file_digest(path, Path(job.digests), context))
            share_done(len(digests) / len(paths))
        return digest(digests)

    configs = [read_table(path) for name in _CONFIGS if (path := folder / name).exists()]
    fingerprint = {
        "config": digest([{k: v for k, v in config.items() if k not in _INCIDENTAL} for config in configs]),
        "tokenizer": hashes(_tokenizer_files(folder)),
    }
    if (folder / _TARGET_VOCABULARY).exists():
        fingerprint["target vocabulary"] = hashes([folder / _TARGET_VOCABULARY])
    if "vision_config" in configs[0] or "num_channels" in configs[0]:
        fingerprint[IMAGE_PROCESSOR] = hashes(_processor_files(folder))
    if modules:
        fingerprint["modules"] = hashes(
            [folder / "modules.json", *(x for y in modules for x in sorted(folder.glob(f"{y}/*.*")))]
        )
    if trust.remote_code:
        fingerprint["code"] = hashes(sorted(folder.glob("*.py")))
    if files:
        fingerprint["weights"] = hashes(files, context.share_done)
    return Fetched(str(folder), None if job.local else folder.name, fingerprint)


def _merged(adapter: Path, context: Context, job: Fetch) -> Fetched:
    config = read_table(adapter / _ADAPTER)
    if not (named := config.get("base_model_name_or_path")):
        raise HarnessError(f"{job.model} is an adapter, and its {_ADAPTER} has no base_model_name_or_path. Add that.")
    places = (Path(named), adapter / named, adapter.parent / named)
    local = next((place for place in places if (place / "config.json").exists()), None)
    asked = replace(job, model=str(local or named), local=bool(local), revision=config.get("revision"), weights=True)
    try:
        base = _model(context, asked)
    except Unsupported as error:
        raise Unsupported(f"{job.model} is an adapter, and needs its base model. {error}") from error
    if not job.local:
        _download(job.model, adapter.name, ("adapter_model.*",))
    if not (files := sorted(adapter.glob("adapter_model.*"))):
        raise HarnessError(f"{job.model} lacks the adapter's weights: adapter_model.safetensors.")
    own = [_file_digest(path, Path(job.digests), context) for path in (adapter / _ADAPTER, *files)]
    fingerprint = base.fingerprint | {"weights": digest([base.fingerprint["weights"], own])}
    if half_precision_of(Path(base.path)):
        fingerprint["precision of the adapter's merge"] = "float32"

    def merge(folder: Path) -> None:
        from harness.reference.adapters import merge

        context.progress("merging the adapter")
        merge(Path(base.path), adapter, folder)
        _link(_tokenizer_files(Path(base.path)) + _processor_files(Path(base.path)), folder)

    revision = None if job.local else adapter.name
    merged = Fetched(
        _assembled(fingerprint, merge, context, job), revision, fingerprint, assembled=True, base=base.path
    )
    if not (adapter / "tokenizer_config.json").exists():
        return merged
    merged = _with_tokenizer(merged, adapter, context, job)
    has_lost_rules = was_resaved(adapter) and shares_a_vocabulary(adapter, Path(base.path))
    return _with_rules_of(Path(base.path), merged, context, job) if has_lost_rules else merged


def _with_rules_of(base: Path, model: Fetched, context: Context, job: Fetch) -> Fetched:
    """The model with its own tokens and template, and its base's rules for cutting text."""
    own = Path(model.path)
    kept = sorted(x for x in own.iterdir() if (x.is_file() or x.name in modules_in(own)) and x.name != TOKENIZER_JSON)

    def assemble(folder: Path) -> None:
        _link(kept, folder)
        write_json(folder / TOKENIZER_JSON, with_rules_of(base, own))

    rules = _file_digest(base / TOKENIZER_JSON, Path(job.digests), context)
    path = _assembled([model.fingerprint, rules, list(map(str, kept))], assemble, context, job)
    return replace(model, path=path, assembled=True)


def _with_tokenizer(model: Fetched, source: Path, context: Context, job: Fetch) -> Fetched:
    if not (files := _tokenizer_files(source)):
        raise HarnessError(f"{job.tokenizer} has no tokenizer.")
    folder = Path(model.path)
    kept = {x for x in folder.iterdir() if x.is_file() or x.name in modules_in(folder)}
    others = sorted(kept - set(_tokenizer_files(folder)))
    hashes = [_file_digest(file, Path(job.digests), context) for file in files]
    fingerprint = model.fingerprint | {"tokenizer": digest(hashes)}
    path = _assembled([fingerprint, list(map(str, files + others))], partial(_link, files + others), context, job)
    return replace(model, path=path, fingerprint=fingerprint, assembled=True)


def _tokenizer_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _TOKENIZER for path in folder.glob(pattern))


def _processor_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in PROCESSOR_FILES for path in folder.glob(pattern))


def _link(files: list[Path], folder: Path) -> None:
    for file in files:
        (folder / file.name).symlink_to(file.resolve())


def _assembled(identity: object, make: Callable[[Path], None], context: Context, job: Fetch) -> str:
    if not (path := Path(f"{job.assembled}-{digest(identity)}")).exists():
        make(made := Path(tempfile.mkdtemp(dir=context.folder)))
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # another run was first
            made.rename(path)
    os.utime(path)
    return str(path)


def commit_of(model: str, revision: str | None = None) -> str | None:
    """The commit that `from_pretrained` loads. A mirror's record of a branch can be ahead of the files that it has."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
    except EntryNotFoundError:  # an adapter, or a tokenizer alone
        return revision


def _download(model: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        revision = commit_of(model, revision)
        # A pattern's * would also match in a subfolder. Each of those is left out unless it starts as a named one does.
        initials = "".join({pattern[0] for pattern in patterns if "/" in pattern})
        nested = [f"[!{initials}]*/*" if initials else "*/*"]
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(patterns), ignore_patterns=nested))
    except Exception as error:  # the hub's errors have no common base across its releases
        if is_disk_full(error):
            raise
        raise Unsupported(refusal(model, error)) from error


def _file_digest(path: Path, known: Path, context: Context) -> str:
    """Remembered for as long as the file is untouched: a large model takes minutes to hash."""
    stat = path.stat()
    memo = known / digest([str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    if memo.exists():
        return str(read_json(memo))
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total.update(block)
            context.progress("hashing")
    write_json(memo, total.hexdigest())
    return total.hexdigest()
