"""Rules 5 and 6: how far from the reference a faithful model may be, and one whose fault is declared."""

from collections.abc import Mapping

from harness.core.finding import QUALITY, FaultKind, Finding, Verdict
from harness.support.messages import SETTING, Message, Phrase

KL, COSINE = "mean_kl", "min_cosine"  # keys of a case's `limits`, and of an `xfail`
# Each lies between the poorest trained model that people ship and one that is ruined: see docs/figures.md.
DEFAULT_LIMITS = {KL: 1.0, COSINE: 0.8}
ABOUT_AS_MUCH = 1.5  # of a declared size: machines and releases move a fault's effect a little

_MEASURES = {KL: "mean KL is {:.3g}", COSINE: "the worst cosine is {:.3g}"}


def size_text(sizes: Mapping[str, float]) -> str:
    return " and ".join(_MEASURES[key].format(value) for key, value in sizes.items())


def ruined(sizes: Mapping[str, float], own_limits: Mapping[str, float]) -> list[Finding]:
    """Applies each default limit on quality that the user has not replaced."""
    return [
        _over_limit(Message(size_text({key: size}), ", and the default of ", SETTING[key], f" allows {limit:g}"))
        for key, size in sizes.items()
        if key not in own_limits and _is_past(key, size, limit := DEFAULT_LIMITS[key])
    ]


def beyond_the_declared(sizes: Mapping[str, float], declared: Mapping[str, float]) -> Phrase:
    """Why a fault is too large for its declaration, if it is. One without a size is held to the default limit."""
    for key, size in sizes.items():
        if key not in declared and _is_past(key, size, DEFAULT_LIMITS[key]):
            return (
                f"{size_text({key: size})}, and an `xfail` without a size excuses {DEFAULT_LIMITS[key]:g}. "
                f"If the known fault is this large, add `{key} = {size:.2g}` to it"
            )
        if key in declared and _distance(key, size) > ABOUT_AS_MUCH * _distance(key, declared[key]):
            return f"{size_text({key: size})}, and the known fault is declared with {declared[key]:g}"
    return ""


def _over_limit(reason: Phrase) -> Finding:
    return Finding(QUALITY.name, Verdict.OVER_LIMIT, reason, kind=FaultKind.QUALITY, probe=QUALITY)


def _is_past(key: str, size: float, limit: float) -> bool:
    return not _distance(key, size) <= _distance(key, limit)


def _distance(key: str, value: float) -> float:
    return 1 - value if key == COSINE else value
