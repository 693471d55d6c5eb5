"""Installs the servers that the tests run: python -m tests.servers.install llama.cpp ollama sglang vllm

SGLang and vLLM come from their own wheels, without their GPU dependencies. docs/servers.md says what stands in.
"""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

HERE = Path(__file__).parent
SERVERS = Path(sys.prefix) / "servers"

_NO_KERNELS = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return missing
"""


def from_conda_forge(package, folder):
    run(
        "micromamba",
        "create",
        "--quiet",
        "--yes",
        "--prefix",
        folder,
        "--override-channels",
        "-c",
        "conda-forge",
        package,
    )


def sglang(folder):
    (environment(folder) / "sgl_kernel.py").write_text(_NO_KERNELS)


def vllm(folder):
    packages = environment(folder)
    (packages / "vllm_operators.py").symlink_to(HERE.resolve() / "vllm_operators.py")
    rewrite(packages / "vllm/_cpu_ops.py", lambda text: f"{text}\nfrom vllm_operators import *\n")
    # Its runner for CPUs without Triton is otherwise only for those that are not x86.
    rewrite(
        packages / "vllm/platforms/cpu.py",
        lambda text: text.replace("== CpuArchEnum.X86 and not HAS_TRITON", "is None").replace(
            "not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86", "True"
        ),
    )


def environment(folder):
    python = folder / "bin/python"
    run(sys.executable, "-m", "venv", folder)
    run(python, "-m", "pip", "install", "--quiet", "--no-deps", "torch==2.13.0")
    pins = HERE / f"{folder.name}.txt"
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", python, "-r", pins)
    (packages,) = folder.glob("lib/python*/site-packages")
    rewrite(packages / "torchvision/_meta_registrations.py", lambda _: "")  # it is built for torch with CUDA
    return packages


def rewrite(file, change):
    """uv links files to its cache, so one is never written in place."""
    text = change(file.read_text())
    file.unlink()
    file.write_text(text)


def run(*line):
    subprocess.run(line, check=True)


INSTALLERS = {
    "llama.cpp": partial(from_conda_forge, "llama.cpp=8646=cpu*"),
    "ollama": partial(from_conda_forge, "ollama=0.24.0=cpu*"),
    "sglang": sglang,
    "vllm": vllm,
}

if __name__ == "__main__":
    for name in (name for name in sys.argv[1:] if not (SERVERS / name / "done").exists()):
        shutil.rmtree(SERVERS / name, ignore_errors=True)
        INSTALLERS[name](SERVERS / name)
        (SERVERS / name / "done").touch()
