"""llama.cpp as people install it, and what its newest builds and a GPU's kernels do."""

import functools
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from harness.core.roundings import AsArtifact
from harness.engines.llama_cpp import builds, headers
from harness.engines.llama_cpp.kernels import GgmlKernels
from harness.engines.llama_cpp.settings import LlamaSettings
from tests.conftest import ASSETS
from tests.families import FAMILIES
from tests.helpers import artifact_of, made_once, probes
from tests.models import LLAMA, MIXTURE
from tests.planted import schemes
from tests.planted.artifacts import edited_gguf
from tests.planted.checkpoints import with_a_real_tokenizer
from tests.programs import NEWEST_LLAMA_CPP
from tests.servers import running

CONDA = running.LLAMA_CPP.parent
WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "attention_bias": False}
INPUTS = {"prompts": ["one two three", "four five"], "max_new_tokens": 4}
NEWEST = {"backend": "llama.cpp", "build": str(NEWEST_LLAMA_CPP), "dtypes": ["float32", "int8"]}
UP = "model.layers.1.mlp.up_proj"
newest = pytest.mark.needs("the newest llama.cpp")


def copy_files(pattern, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in CONDA.glob(pattern):
        shutil.copy(file, folder, follow_symlinks=False)


@pytest.fixture
def checked_with(command, chat_model, ggufs):
    """Checks a file with the llama.cpp whose programs are in that folder, which is first on PATH."""

    def check(programs, *libraries, **more):
        env = {"PATH": f"{programs}:{os.environ['PATH']}", builds.VARIABLE: ""} | more
        env["LD_LIBRARY_PATH"] = ":".join(map(str, (*libraries, CONDA / "lib")))
        done = command("check", chat_model, ggufs["Q8_0"], "--max-new-tokens", 2, "--long-cap", 128, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return " ".join(done.stdout.split())

    return check


def test_a_prebuilt_archive_gets_the_headers_of_its_release(checked_with, tmp_path):
    for pattern in ("lib/libllama.so*", "lib/libggml*.so*", "bin/llama-server"):
        copy_files(pattern, archive := tmp_path / "llama-b8646")
    (archive / "libllama.so.0.0.8646").symlink_to("libllama.so")  # a shallow clone, as conda-forge's, has no number
    copy_files("include/llama.h", tmp_path / "sources/b8646/include")
    copy_files("include/gg*.h", tmp_path / "sources/b8646/ggml/include")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "sources")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, args=[0.01], daemon=True).start()
        said = checked_with(archive, **{headers.VARIABLE: f"http://127.0.0.1:{mirror.server_port}"})
        mirror.shutdown()
    assert f"llama.cpp 8646, from PATH: {archive}" in said


def test_homebrew_has_ggml_in_another_keg(checked_with, tmp_path):
    own, ggml = tmp_path / "Cellar/llama.cpp/8646", tmp_path / "Cellar/ggml/0.9.11"
    for folder, start in ((own, "llama"), (ggml, "gg")):
        copy_files(f"lib/lib{start}*.so*", folder / "lib")
        copy_files(f"include/{start}*.h", folder / "include")
    copy_files("bin/llama-server", own / "bin")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/llama-server").symlink_to(own / "bin/llama-server")
    assert f"llama.cpp 8646, from PATH: {own}" in checked_with(tmp_path / "bin", ggml / "lib")


@newest
def test_loadable_backends_and_a_type_that_the_gguf_package_lacks(run, pool, settings):
    """The weights are seeded, and not trained to three levels, so Q2_0 is faithful and ruined."""
    variant = NEWEST | {"convert": {"quantization": "Q2_0"}, "limits": {"mean_kl": 100}}
    sound, other = (
        pool.wait(artifact_of({"architecture": WIDE, "seed": x}, variant, pool, settings))[1] for x in (0, 1)
    )
    variants = {x.parent.name: variant | {"convert": {}, "path": str(x)} for x in (sound, other)}
    cells = run(WIDE, variants, inputs=INPUTS).cells
    assert [cell.verdict for cell in cells] == ["pass", "pass", "drift", "drift"], cells[0].reason
    assert ("Q2_0" in cells[0].stored, cells[2].link) == (True, "weights")


@newest
def test_its_routers_are_watched(run):
    cells = run(MIXTURE, {"x": NEWEST | {"convert": {"quantization": "Q8_0"}}}, inputs=INPUTS).cells
    assert [(cell.verdict, probes(cell)["routes"]) for cell in cells] == [("pass", "pass")] * 2


@newest
def test_a_cpu_build_with_rpc_is_no_gpu(script):
    build = builds.find_build(str(NEWEST_LLAMA_CPP), None)
    ask = """
import ctypes, sys
binding = ctypes.CDLL(sys.argv[1])
binding.harness_start(sys.argv[2].encode())
assert (binding.llama_supports_gpu_offload() & 1, binding.harness_has_gpu()) == (1, 0)
"""
    assert build.backends == NEWEST_LLAMA_CPP.resolve() / "bin"
    script(ask, builds.compile_binding(build), build.backends)


@newest
@pytest.mark.parametrize(("scheme", "kind"), [("NVFP4-modelopt", "BF16"), ("FP8-modelopt", "F8_E4M3")])
def test_matrices_with_a_scale_beside_them(run, pool, settings, tmp_path, scheme, kind):
    reference = {"architecture": WIDE, "recipe": 2}
    source, _ = pool.wait(artifact_of(reference, {"backend": "transformers"}, pool, settings))
    sound = (
        made_once(f"for-gguf-{scheme}", lambda x: schemes.quantize(source, x, scheme, tools=ASSETS / "modelopt"))
        / scheme
    )
    folders = {
        "sound": sound,
        "scales": schemes.edited(sound, tmp_path / "scales", schemes.scales_times(UP, 1.1)),
        "inputs": schemes.edited(sound, tmp_path / "inputs", schemes.input_scale_times(UP, 0.02)),
    }
    converting, variants = NEWEST | {"convert": {"quantization": kind}}, {}
    for name, folder in folders.items():
        variants[name] = NEWEST | {
            "path": str(pool.wait(artifact_of({"model": str(folder)}, converting, pool, settings))[1])
        }
    exact, rounded, scales, _, inputs, _ = run(reference, variants, inputs=INPUTS).cells
    assert (exact.verdict, rounded.verdict, exact.hides_below < 1e-3) == ("pass", "pass", True), exact.reason
    assert {"NVFP4", "F8_E4M3"} & set(exact.stored)
    assert (f"{UP}.weight is scaled by 1." in scales.reason, "input scale that clips" in inputs.reason) == (True, True)


@newest
def test_a_scale_beside_a_plain_matrix(run, pool, settings, tmp_path):
    def with_a_scale(scale):
        def change(tensors):
            tensors["blk.1.ffn_up.weight"] /= 3
            tensors["blk.1.ffn_up.scale"] = np.array([scale], np.float32)

        return {"path": str(edited_gguf(plain, tmp_path / f"{scale}.gguf", tensors=change)), "dtypes": "float32"}

    plain = pool.wait(artifact_of({"architecture": WIDE}, NEWEST, pool, settings))[1] / "model.gguf"
    sound, wrong = run(WIDE, {str(x): NEWEST | with_a_scale(x) for x in (3, 3.03)}, inputs=INPUTS).cells
    assert (sound.verdict, f"{UP}.weight is scaled by 1.01" in wrong.reason) == ("pass", True), sound.reason


@pytest.mark.needs("llama.cpp")
def test_the_tokenizer_of_a_model_with_latent_attention(run, pool, settings, tmp_path):
    """Build 8646 aborts on loading only the vocabulary of such a file."""
    sizes = {"q_lora_rank": 64, "kv_lora_rank": 64, "vocab_size": 49152}
    seeded, _ = pool.wait(
        artifact_of({"architecture": FAMILIES["deepseek_v3"] | sizes}, {"backend": "transformers"}, pool, settings)
    )
    variant = {"backend": "llama.cpp", "convert": {"quantization": "Q8_0"}}
    (cell,) = run(
        {"model": str(with_a_real_tokenizer(seeded, tmp_path / "model"))}, {"x": variant}, inputs=INPUTS
    ).cells
    assert (cell.verdict, probes(cell)["tokenizer"]) == ("pass", "pass"), cell.reason


@pytest.mark.parametrize("width", [256, 4096])
def test_a_gpus_noise_is_that_of_summing_in_float16(width):
    random = np.random.default_rng(0)
    left, right = (random.standard_normal(x).astype(np.float16).astype(np.float32) for x in ((32, width), (width, 64)))
    exact, summed = left @ right, np.zeros((32, 64), np.float16)
    for start in range(0, width, 16):
        summed = (summed + left[:, start : start + 16] @ right[start : start + 16]).astype(np.float16)
    on_cpu, on_gpu = (kernels_with(on_gpu=x) for x in (False, True))
    simulated = on_gpu.output_rounding("float16", width)(exact)
    assert np.std(simulated - exact) == pytest.approx(np.std(summed - exact), rel=0.15)
    assert on_cpu.output_rounding("float16", width) is None


def kernels_with(**run):
    return GgmlKernels(LlamaSettings(), run=AsArtifact(artifact=None, **run), gelu_by_tanh=False)


def test_flash_attentions_noise_on_an_image_is_that_of_summing_like_values_in_float16():
    random = np.random.default_rng(0)
    values = (random.standard_normal(512) + 0.3 * random.standard_normal((1000, 512))).astype(np.float32)
    summed, exact = np.zeros(512, np.float16), values.sum(axis=0)
    for row in values:
        summed = (summed + row).astype(np.float16)
    _, noisy = kernels_with(on_images=True).round_attention(np.ones((1, 1000), np.float32), values, of_values=True)
    assert 0.5 < np.std(noisy.sum(axis=0) - exact) / np.std(summed - exact) < 2
