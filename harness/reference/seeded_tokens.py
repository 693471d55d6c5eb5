"""Which ids a seeded model's special tokens get."""

import itertools
from typing import Any

from harness.golden.whisper_settings import END, NO_TIMESTAMPS

ROBERTAS = ("roberta", "xlm-roberta", "camembert", "mpnet")  # these count positions on from their padding's id
NAMES = {"pad": "<pad>", "bos": "<s>", "eos": "</s>", "unk": "<unk>"}
LANGUAGES = ("<|en|>", "<|de|>", "<|fr|>", "<|ja|>")
_TASKS = ("<|translate|>", "<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nospeech|>", NO_TIMESTAMPS)
# Engines find Whisper's tokens by this order, and take the empty token as the sign of many languages.
WHISPER = ("", END, "<|startoftranscript|>", *LANGUAGES, *_TASKS, *(f"<|{n * 0.02:.2f}|>" for n in range(64)))


def special_ids(config: dict[str, Any], size: int) -> dict[str, int]:
    kind = config["model_type"]
    if kind == "whisper":
        end = size - len(WHISPER) + 1
        return dict.fromkeys(NAMES, end) | {"start": end + 1}
    ids = {role: config.get(f"{role}_token_id") for role in ("pad", "eos", "bos")}
    kept = {role: token for role, token in ids.items() if isinstance(token, int) and 0 <= token < size}
    if kind == "marian":
        kept["pad"] = size - 1  # its converter takes the last token for padding
    elif kind in ("m2m_100", *ROBERTAS):
        kept.setdefault("pad", 1)  # positions count on from this id, and the converter assumes 1
    free = (token for token in itertools.count() if token not in kept.values())
    special = {role: kept[role] if role in kept else next(free) for role in ("pad", "eos", "bos", "unk")}
    start = "eos" if kind in ("bart", "mbart", "m2m_100") else "bos" if "gemma" in kind else "pad"
    return special | {"start": special[start]}


def own_start(config: dict[str, Any]) -> int | None:
    """The config's own start token, where it can be kept and is not the one that `special_ids` gives."""
    start, size = config.get("decoder_start_token_id"), config.get("vocab_size", 1 << 31)
    fixed = config["model_type"] in ("whisper", "marian")  # their engines assume their own
    if fixed or not isinstance(start, int) or not isinstance(size, int) or not 0 <= start < size:
        return None
    return None if start == special_ids(config, size)["start"] else start
