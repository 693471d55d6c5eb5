"""Starts a Python server from this worker's environment, and has each of its ranks report what it holds."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.instance import RankState
from harness.core.parallel import Parallel
from harness.engines.checkpoint_server import rank as in_a_rank
from harness.engines.checkpoint_server.puppet import write_puppet
from harness.instances.server.process import ServerProcess, as_text
from harness.protocol import Unsupported
from harness.support.files import read_json

RANK_MODULE = "harness_rank"
_IMPORT_SECONDS = 180


class CheckpointServer(ServerProcess):
    usage_error = re.compile(r"error: (unrecognized arguments.*|argument .*)")
    error = re.compile(r"^(?:\w+\.)*\w*(?:Error|Exception)\b.*", re.M)

    def program(self) -> list[str]:
        raise NotImplementedError

    def all_options(self) -> dict[str, Any]:
        """The variant's `load` table, with the harness's own flags."""
        raise NotImplementedError

    def command(self) -> list[str]:
        if self.launch.load.dtype.startswith("int8"):
            raise Unsupported(
                f"{self.title}'s dtypes are float32, float16 and bfloat16. A quantized checkpoint goes in `path`"
            )
        if self.launch.load.shared_gpu:
            raise Unsupported(f"{self.title} needs a GPU for each rank")
        if self.launch.load.parallel == Parallel.EXPERT and self.launch.load.device == "cpu":
            raise Unsupported(f"{self.title}'s expert parallel needs GPUs: on a CPU, every rank runs all the experts")
        (self.folder / "hook").mkdir()
        shutil.copy(in_a_rank.__file__, self.folder / "hook" / f"{RANK_MODULE}.py")
        return [*self.program(), *flags(self.all_options())]

    def variables(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(self.folder / "hook"), os.environ.get("PYTHONPATH")]))
        variables = super().variables() | {"PYTHONPATH": path, in_a_rank.FOLDER: str(self.folder)}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # it would compile itself at every start
        return variables

    def sizes(self) -> tuple[int, int]:
        """The ranks that split each layer, and the stages. Expert parallel runs on the former."""
        load = self.launch.load
        return (1, load.ranks) if load.parallel == Parallel.PIPELINE else (load.ranks, 1)

    def report_of(self, rank: int) -> dict[str, Any]:
        return dict(read_json(file)) if (file := self.folder / f"rank-{rank}.json").exists() else {}

    def held_by(self, rank: int) -> dict[str, Any]:
        return {key: value for key, value in self.report_of(rank).items() if key != "pid"}

    def ranks(self) -> list[RankState]:
        ranks = super().ranks()
        if self.launch.load.parallel != Parallel.PIPELINE:
            return ranks
        whole = sum(rank.loaded.whole_bytes for rank in ranks)
        return [replace(rank, loaded=replace(rank.loaded, whole_bytes=whole)) for rank in ranks]

    def patience(self) -> float:
        return max(super().patience(), 0 if any(self.folder.glob("rank-*.json")) else _IMPORT_SECONDS)

    def write_puppet(self, folder: Path) -> Path:
        write_puppet(Path(self.launch.load.path), folder / "puppet")
        return folder / "puppet"


def flags(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            yield flag
        elif isinstance(value, list) and not any(isinstance(each, dict) for each in value):
            yield from (flag, *map(str, value))
        elif value is not False:
            yield f"{flag}={as_text(value)}"
