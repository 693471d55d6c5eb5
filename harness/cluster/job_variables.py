"""What an MPI launcher tells its processes through the environment."""

import os

SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def launched_size() -> int:
    """How many ranks the launcher says that it started; 0 outside an MPI job."""
    return _first(SIZES)


def launched_rank() -> int:
    return _first(_RANKS) if launched_size() else 0


def _first(names: tuple[str, ...]) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 0)
