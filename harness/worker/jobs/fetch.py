"""Finds a reference on disk or on the hub, and takes its fingerprint."""

import glob
import hashlib
from pathlib import Path

from harness.errors import HarnessError
from harness.files import digest, read_json, refuse_impostor, write_json
from harness.jobs import Fetch, Fetched
from harness.messages import Context
from harness.protocol import Unsupported
from harness.worker import trust
from harness.worker.job import describe_error, is_disk_full
from harness.worker.jobs import runs

_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.spm", "chat_template.jinja"),
)
_SMALL = ("config.json", "generation_config.json", "adapter_config.json", "preprocessor_config.json", *_TOKENIZER)
_TARGET_VOCABULARY = "target_vocab.json"  # Marian's, where the two languages do not share one
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_POINTER_BYTES = 1024
# These say where and with what a config was saved, not what the model is.
_INCIDENTAL = ("transformers_version", "_name_or_path", "_commit_hash", "_from_model_config")


@runs(Fetch)
def run(context: Context, job: Fetch) -> Fetched:
    """Downloads the weights only if asked. Raises `Unsupported` where the hub does not give them."""
    context.progress("fetching")
    code = ("*.py",) if trust.remote_code else ()
    folder = Path(job.model) if job.local else _download(job.model, job.revision, (*_SMALL, _TARGET_VOCABULARY, *code))
    if (folder / "adapter_config.json").exists():
        raise HarnessError(f"{job.model} is an adapter. Merge it into its base model, and name the merged folder.")
    if not (folder / "config.json").is_file():
        raise HarnessError(f"{job.model} has no config.json, so it is not a Hugging Face model.")
    for name in _WEIGHTS:
        if job.weights and not job.local and not _weight_files(folder):
            _download(job.model, folder.name, (name, f"{name}.index.json"))
            if not (folder / name).is_file() and (shards := _shards(folder, name)):
                _download(job.model, folder.name, tuple(map(glob.escape, shards)))
    files = _weight_files(folder)
    if job.weights and not files:
        raise HarnessError(f"{job.model} lacks its weights: model.safetensors, pytorch_model.bin, or a shard.")

    for file in files:
        if file.suffix == ".safetensors" or file.stat().st_size < _POINTER_BYTES:  # a pytorch_model.bin is a zip
            refuse_impostor(file)

    def hashes(paths: list[Path]) -> str:
        return digest([_file_digest(path, Path(job.digests), context) for path in paths])

    configs = [read_json(path) for name in _SMALL[:2] if (path := folder / name).exists()]
    fingerprint = {
        "config": digest([{k: v for k, v in config.items() if k not in _INCIDENTAL} for config in configs]),
        "tokenizer": hashes(sorted(path for pattern in _TOKENIZER for path in folder.glob(pattern))),
    }
    if (folder / _TARGET_VOCABULARY).exists():
        fingerprint["target vocabulary"] = hashes([folder / _TARGET_VOCABULARY])
    if trust.remote_code:
        fingerprint["code"] = hashes(sorted(folder.glob("*.py")))
    if files:
        fingerprint["weights"] = hashes(files)
    return Fetched(str(folder), None if job.local else folder.name, fingerprint)


def _download(model: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's errors have no common base across its releases
        if is_disk_full(error):
            raise
        raise Unsupported(describe_error(error)) from error


def _weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        shards = [folder / shard for shard in _shards(folder, name)]
        if shards and all(shard.is_file() for shard in shards):
            return shards
    return []


def _shards(folder: Path, name: str) -> list[str]:
    """They may have any names, so only the index knows them."""
    index = folder / f"{name}.index.json"
    return sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else []


def _file_digest(path: Path, known: Path, context: Context) -> str:
    """Remembered for as long as the file is untouched: a large model takes minutes to hash."""
    stat = path.stat()
    memo = known / digest([str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    if memo.exists():
        return str(read_json(memo))
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 26):
            total.update(block)
            context.progress("hashing")
    write_json(memo, total.hexdigest())
    return total.hexdigest()
