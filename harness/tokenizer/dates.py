"""Chat templates that write the date. The harness renders them on one fixed day, and a server on its own."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time
from typing import Any

from numpy.typing import NDArray

FIXED_DAY = date(2025, 1, 15)
DAYS = 25 * 366  # from that one on, for which a golden knows how many tokens the date takes
MARK = "⟦{}⟧"  # around a format of strftime, where a template has called `strftime_now`

_MARKED = re.compile("⟦(.*?)⟧", re.S)
_TIME_OF_DAY, _ANY_TIME = re.compile("%-?[HIMSfpRTXzZ]"), "␀"


@dataclass(frozen=True)
class Dated:
    """A conversation as it is written on any day."""

    marked: str
    extra_tokens: NDArray[Any]  # for each day, how many more it has than on the fixed day

    def is_text_of(self, day: date, text: str) -> bool:
        without_times = _MARKED.sub(lambda found: day.strftime(_TIME_OF_DAY.sub(_ANY_TIME, found[1])), self.marked)
        return bool(re.fullmatch(re.escape(without_times).replace(_ANY_TIME, r"[\w:+-]*"), text))

    def extra_tokens_on(self, day: date) -> int | None:
        number = (day - FIXED_DAY).days
        return int(self.extra_tokens[number]) if 0 <= number < len(self.extra_tokens) else None


def written_on(day: date, marked: str) -> str:
    return _MARKED.sub(lambda found: datetime.combine(day, time(12)).strftime(found[1]), marked)


def around_the_dates(marked: str, margin: int = 32) -> str:
    """The stretch of a marked text whose tokens can differ from day to day."""
    return marked[max(marked.index(MARK[0]) - margin, 0) : marked.rindex(MARK[-1]) + margin]
