"""Messages as data. One is put into words once, where it is known who reads it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    """Something that users give as a flag on the command line, or as a key in a case file."""

    flag: str
    key: str


@dataclass(frozen=True)
class ProbeTag:
    """The name of the probe that showed a fault. Stored reasons have it, and sentences for people leave it out."""

    probe: str


@dataclass(frozen=True, init=False)
class Message:
    """A sentence with parts whose wording depends on the reader. Any other sentence is a plain string."""

    parts: "tuple[Phrase | Setting | ProbeTag, ...]"

    def __init__(self, *parts: "Phrase | Setting | ProbeTag") -> None:
        object.__setattr__(self, "parts", parts)

    def __str__(self) -> str:
        return render(self)


Phrase = str | Message


def render(phrase: Phrase | Setting | ProbeTag, *, flags: bool = False, tags: bool = True) -> str:
    """Puts a message into words. With `flags`, settings are named as on the command line."""
    match phrase:
        case Message():
            return "".join(render(part, flags=flags, tags=tags) for part in phrase.parts)
        case Setting():
            return phrase.flag if flags else f"`{phrase.key}`"
        case ProbeTag():
            return f" [{phrase.probe}]" if tags else ""
    return phrase


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


# Each option of `check` that sets a limit on quality, and its key in a case's `limits`.
LIMIT_OPTIONS = {
    "max_kl": "mean_kl",
    "max_kl_p99": "kl_p99",
    "max_changed_tokens": "changed_tokens",
    "max_perplexity_ratio": "perplexity_ratio",
    "max_changed_outputs": "changed_outputs",
    "min_cosine": "min_cosine",
}
_NAMED_ALIKE = (
    *("allow_reload", "dtypes", "heavy", "long_cap", "max_new_tokens", "mmproj", "served_model", "skip"),
    *("source_language", "target_language", "trust_remote_code"),
)
_OPTIONS = LIMIT_OPTIONS | {"weights": "path"} | {key: key for key in _NAMED_ALIKE}
SETTING = {key: Setting(flag_of(option), key) for option, key in _OPTIONS.items()}  # by its key in a case file
