"""The ways in which a model is split over ranks."""

from dataclasses import dataclass
from enum import StrEnum

from harness.support.spelling import nearest


class Parallel(StrEnum):
    TENSOR = "tensor"  # each rank has a slice of each matrix
    EXPERT = "expert"  # each rank has some of the experts of a mixture of experts (MoE)
    PIPELINE = "pipeline"  # each rank, or stage, has some of the layers


@dataclass(frozen=True)
class Layout:
    """A number of ranks, and how the model is split over them. On one rank it is not split."""

    ranks: int = 1
    parallel: Parallel | None = None  # on several ranks, tensor parallel unless it is given

    def __post_init__(self) -> None:
        object.__setattr__(self, "parallel", self.parallel or Parallel.TENSOR if self.ranks > 1 else None)

    @property
    def id(self) -> str:
        """As test ids have it: "2" for tensor parallel, and "2-expert" for another kind."""
        return f"{self.ranks}-{self.parallel}" if self._is_named else str(self.ranks)

    def __str__(self) -> str:
        if self.ranks == 1:
            return "1 rank"
        return f"{self.ranks} ranks" + (f" in {self.parallel} parallel" if self._is_named else "")

    @property
    def _is_named(self) -> bool:
        return self.parallel not in (None, Parallel.TENSOR)


ONE_RANK = Layout()


def parse_parallel(text: str) -> Parallel:
    if text not in (kinds := [kind.value for kind in Parallel]):
        raise ValueError(f"{text!r} is not a kind of parallelism. {nearest(text, kinds)}")
    return Parallel(text)
