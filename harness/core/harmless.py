"""Keys that cannot change a model's output. Only a key on such a list can end as harmless."""

from collections.abc import Mapping, Sequence

from harness.core.finding import Finding, SkipCause, Verdict

DESCRIBES = "it only describes the model"


class HarmlessKeys:
    """The exact keys of one kind of file that are harmless.

    tests/inventory/test_harmless_keys.py changes each key of each list, and asks the real library whether anything
    moved. A list that it has no library for fails that test.
    """

    def __init__(self, place: str, by_reason: Mapping[str, Sequence[str]]) -> None:
        self.place = place
        self.reasons = {key: reason for reason, keys in by_reason.items() for key in keys}

    def __contains__(self, key: str) -> bool:
        return key in self.reasons

    def item(self, name: str, key: str) -> Finding:
        """The finding for a listed key. `name` is what results call it."""
        return Finding(name, Verdict.SKIP, self.reasons[key], skip_cause=SkipCause.NOT_APPLICABLE, is_listed=True)
