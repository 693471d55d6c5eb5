"""What a streamed reference asks of a GPU as it loads. CUDA's memory calls are stubbed, so no GPU is needed."""

import os
import subprocess
import sys

import pytest

from tests.models import LLAMA

LOAD = """
import sys, torch
from harness.protocol import Load
from harness.reference import architecture
from harness.reference.model import load_streamed
from harness.reference.streamed import Streamed

def is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")

class OnTheCpu(torch.overrides.TorchFunctionMode):
    asked = 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.device or not any(map(is_cuda, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        args = ["cpu" if is_cuda(x) else x for x in args]
        result = function(*args, **{name: "cpu" if is_cuda(x) else x for name, x in kwargs.items()})
        self.asked += 0 if isinstance(result, Streamed) else result.nbytes
        return result

torch.cuda.mem_get_info = lambda *_: (7 << 30, 80 << 30)
torch.cuda.memory_reserved = torch.cuda.memory_allocated = lambda *_: 0
torch.cuda.current_device = lambda: 0
with OnTheCpu() as gpu:
    options = {"use_kernels": False}  # choosing kernels would ask the GPU what it is
    load = Load(path=sys.argv[1], task="decoder", dtype="float32", device="cuda", threads=1, options=options)
    gpu_device = type("Device", (), {"index": "cuda:0"})  # a CPU build of torch takes no bare number for a GPU
    model = load_streamed(load, architecture.config_in(load.path), gpu_device)
print(gpu.asked, sum(x.nbytes for x in model.parameters() if x.ndim == 1), sum(x.nbytes for x in model.parameters()))
"""


@pytest.mark.slow
def test_it_takes_room_for_its_vectors_and_not_for_its_matrices(folders):
    env = os.environ | {"HF_DEACTIVATE_ASYNC_LOAD": "1"}  # the stub holds only in its own thread
    done = subprocess.run([sys.executable, "-c", LOAD, folders(LLAMA)[0]], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    asked, vectors, whole = map(int, done.stdout.split())
    assert vectors <= asked < whole / 10
