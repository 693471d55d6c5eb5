"""Like CTranslate2's tensor parallel, this calls MPI_Init itself and needs a world of its own."""

import ctypes
import os
import sys
from dataclasses import replace

from harness.engines.transformers.backend import Transformers


class OwnMpi(Transformers):
    def __init__(self, load):
        self.mpi = None
        if load.ranks > 1:
            assert "mpi4py" not in sys.modules
            self.mpi = ctypes.CDLL("libmpi.so.40", mode=ctypes.RTLD_GLOBAL)
            world = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.in_dll(self.mpi, "ompi_mpi_comm_world")))
            rank, size = ctypes.c_int(), ctypes.c_int()
            assert self.mpi.MPI_Init(None, None) == 0
            self.mpi.MPI_Comm_rank(world, ctypes.byref(rank))
            self.mpi.MPI_Comm_size(world, ctypes.byref(size))
            assert (rank.value, size.value) == (load.rank, load.ranks)
            print(f"MPI world of {size.value}")
            if load.options.get("dies") == load.rank:
                os._exit(7)
        super().__init__(replace(load, options={}))

    def close(self):
        super().close()
        if self.mpi:
            self.mpi.MPI_Finalize()


class SaysWhereItRuns(OwnMpi):
    def __init__(self, load):
        setting, job = os.environ.get("OMPI_MCA_coll_base_verbose"), os.environ.get("SLURM_JOBID")
        print(f"cores {len(os.sched_getaffinity(0))}, setting {setting}, Slurm job {job}")
        super().__init__(load)
