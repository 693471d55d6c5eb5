"""The real servers, on loopback. Each is a context manager that gives its URL."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from tests.servers.install import SERVERS

LLAMA_CPP = Path(os.environ.get("HARNESS_LLAMA_CPP", "/nowhere")) / "bin"
SLOWEST = ["long-answers", "boundaries"]  # probes that only their own tests need
QUICKLY = tuple(word for probe in SLOWEST for word in ("--skip", probe))
SGLANG_PYTHON = SERVERS / "sglang/bin/python"
CONVERT = f"import runpy; runpy.run_path({str(LLAMA_CPP / 'convert_hf_to_gguf.py')!r}, run_name='__main__')"


def is_installed(name):
    return (LLAMA_CPP / name if name == "llama-server" else SERVERS / name / "done").exists()


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(line, port, env=None, ready="/health"):
    url, variables = (
        f"http://127.0.0.1:{port}",
        os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | (env or {}),
    )
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(list(map(str, line)), env=variables, stdout=log, stderr=log, process_group=0)
        try:
            deadline = time.monotonic() + 400
            while not answers(url + ready):
                assert server.poll() is None and time.monotonic() < deadline, os.pread(log.fileno(), 1 << 20, 0)[-3000:]
                time.sleep(0.1)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def answers(url):
    with (
        contextlib.suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30),
    ):
        return True
    return False


def llama_server(file, *flags):
    port = free_port()
    return serving([LLAMA_CPP / "llama-server", "-m", file, "--port", port, "-t", 1, *flags], port)


@contextlib.contextmanager
def ollama(home, modelfiles, **env):
    """Serves a model for each Modelfile, under its name."""
    program, port = SERVERS / "ollama/bin/ollama", free_port()
    env |= {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    home.mkdir(exist_ok=True)
    with serving([program, "serve"], port, env, "/api/version") as url:
        for name, text in modelfiles.items():
            (home / "Modelfile").write_text(text)
            line = [program, "create", name, "-f", home / "Modelfile"]
            subprocess.run(line, env=os.environ | env, check=True, capture_output=True)
        yield url


def sglang(model, *flags):
    assert has_only_loopback(), "SGLang's ranks listen on every interface"
    port = free_port()
    line = [SGLANG_PYTHON, "-m", "sglang.launch_server", "--model-path", model, "--port", port, "--device", "cpu"]
    line += ["--attention-backend", "torch_native", "--sampling-backend", "pytorch", "--grammar-backend", "none"]
    line += ["--disable-overlap-schedule", "--max-total-tokens", 4096, *flags]
    return serving(
        line, port, {"SGLANG_USE_CPU_ENGINE": "1", "TORCH_COMPILE_DISABLE": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0"}
    )


def vllm(model, *flags):
    assert has_only_loopback(), "vLLM's ranks listen on every interface"
    port = free_port()
    line = [SERVERS / "vllm/bin/vllm", "serve", model, "--host", "127.0.0.1", "--port", port, "--enforce-eager"]
    line += ["-cc", '{"custom_ops":["none"]}', "--max-num-seqs", 16, "--max-num-batched-tokens", 512, *flags]
    env = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return serving(
        line, port, env | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "TORCHDYNAMO_DISABLE": "1"}
    )


def fixed_modelfile(advice, file):
    """Does what the advice of a failed check of Ollama says."""
    lines = re.findall(r'TEMPLATE """.*?"""|(?<=`)PARAMETER [^`]*', "\n".join(advice))
    return "\n".join([f"FROM {file}", *lines])
