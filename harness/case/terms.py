"""Advice names a setting as its reader gives it: as a flag, or as a key of the case file."""

import re

_FLAGS = {
    "mean_kl": "--max-kl",
    "kl_p99": "--max-kl-p99",
    "changed_tokens": "--max-changed-tokens",
    "perplexity_ratio": "--max-perplexity-ratio",
    "changed_outputs": "--max-changed-outputs",
    **{key: f"--{key.replace('_', '-')}" for key in ("min_cosine", "long_cap", "max_new_tokens", "served_model")},
    **{key: f"--{key.replace('_', '-')}" for key in ("source_language", "target_language", "trust_remote_code")},
}
_KEY = re.compile(rf"(?<![\w\"])`?(?:(?:inputs|limits|reference|variants\.\w+)\.)?({'|'.join(_FLAGS)})`?(?![\w\"=])")
_KEYS = {"--weights": "`path`", "--dtypes": "`dtypes`", "--served-model": "`served_model`"}


def in_flags(text: str) -> str:
    return _KEY.sub(lambda found: _FLAGS[found[1]], text)


def in_keys(text: str) -> str:
    return re.sub("|".join(_KEYS), lambda found: _KEYS[found[0]], text)
