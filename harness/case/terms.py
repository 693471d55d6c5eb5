"""Advice names a setting as its reader gives it: as a flag, or as a key of the case file."""

import re

# Each option of `check` that sets a limit on quality, and its key in a case's `limits`.
LIMIT_OPTIONS = {
    "max_kl": "mean_kl",
    "max_kl_p99": "kl_p99",
    "max_changed_tokens": "changed_tokens",
    "max_perplexity_ratio": "perplexity_ratio",
    "max_changed_outputs": "changed_outputs",
    "min_cosine": "min_cosine",
}
_NAMED_ALIKE = ("long_cap", "max_new_tokens", "served_model", "source_language", "target_language", "trust_remote_code")
_OPTIONS = {key: option for option, key in LIMIT_OPTIONS.items()} | {key: key for key in _NAMED_ALIKE}
_KEY = re.compile(rf"(?<![\w\"])`?(?:(?:inputs|limits|reference|variants\.\w+)\.)?({'|'.join(_OPTIONS)})`?(?![\w\"=])")
_KEYS = {"--weights": "`path`", "--dtypes": "`dtypes`", "--served-model": "`served_model`"}


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def in_flags(text: str) -> str:
    return _KEY.sub(lambda found: flag_of(_OPTIONS[found[1]]), text)


def in_keys(text: str) -> str:
    return re.sub("|".join(_KEYS), lambda found: _KEYS[found[0]], text)
