"""What a newcomer meets: finding llama.cpp, files on the hub, and the words of a result."""

import hashlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness import registry
from harness.case.prompts import read_rows
from harness.engines.llama_cpp import builds
from harness.explain.explain import run_and_name_causes
from harness.reference import fetch
from harness.report.model import load_report
from harness.report.terminal import show_report
from harness.runner.run import Run
from harness.support.errors import HarnessError
from harness.support.spelling import sentence
from tests.models import LLAMA
from tests.planted.catalogue import FAULTS, planted_case
from tests.planted.checkpoints import edited_checkpoint, tensor_in

COMMIT = "a" * 40


def fake_build(folder, *, headers=True):
    for name in ("bin/llama-server", "lib/libllama.so", *(["include/llama.h"] if headers else [])):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch(0o755)
    return folder


def test_llama_cpp_is_found_in_order(tmp_path, monkeypatch):
    own, variable, on_path = (fake_build(tmp_path / name) for name in ("own", "variable", "path"))
    (tmp_path / "links").mkdir()
    (tmp_path / "links/llama-server").symlink_to(on_path / "bin/llama-server")
    monkeypatch.setenv("PATH", str(tmp_path / "links"))
    found = [builds.find_build(*given) for given in ((own, variable), (None, variable), (None, None))]
    assert [(x.root, x.origin) for x in found] == [(own, "`build`"), (variable, builds.VARIABLE), (on_path, "PATH")]


def test_one_on_path_that_cannot_be_called_says_why_and_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(fake_build(tmp_path, headers=False) / "bin"))
    monkeypatch.delenv(builds.VARIABLE, raising=False)
    monkeypatch.setattr(builds.source_build, "has_extra", bool)
    monkeypatch.setattr(builds, "_wheel_version", str)
    assert re.search(r"no llama\.h.* Run: pip install .*\[llama-cpp\]", builds.lacks(None))


def test_a_source_tree_is_found_from_any_of_its_folders(tmp_path):
    for name in ("CMakeLists.txt", "include/llama.h", "out/bin/libllama.so"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for build in (builds.find_build(str(tmp_path / name), None) for name in ("out", "out/bin")):
        assert (build.libraries, build.headers) == (tmp_path / "out/bin", [tmp_path / "include"])


def test_a_prebuilt_archive_is_passed_over_in_words_and_never_taken_for_the_build_above_it(tmp_path, monkeypatch):
    above, extra, archive = fake_build(tmp_path / "usr"), fake_build(tmp_path / "extra"), tmp_path / "usr/archive"
    archive.mkdir()
    for name in ("llama-server", "libllama.so"):
        (archive / name).touch(0o755)
    monkeypatch.setenv("PATH", str(archive))
    monkeypatch.setattr(builds, "_wheel_version", str)
    monkeypatch.setattr(builds.source_build, "built", lambda: extra)
    taken = builds.find_build(None, None)
    assert (taken.root, f"{archive} has no llama.h" in taken.passed_over) == (extra, True)
    with pytest.raises(HarnessError, match=f"{builds.VARIABLE} names no .*archive has no llama.h"):
        builds.find_build(None, str(archive))
    assert [builds.find_build(None, str(above / x)).root for x in ("bin", "lib")] == [above, above]


@pytest.fixture
def hub(tmp_path):
    """A mirror on loopback. Gives its files by repository and name, its variables, and what was fetched."""
    files, fetched = {}, []

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            if listing := re.fullmatch(r"/api/models/(.*)/tree/(.*)", path):
                own = files.get(f"{listing[1]}@{listing[2]}".removesuffix("@main"), {})
                self.body = (
                    own
                    and json.dumps(
                        [{"type": "file", "path": x, "size": len(y), "oid": COMMIT} for x, y in own.items()]
                    ).encode()
                )
            else:
                repository, _, name = path[1:].partition("/resolve/")
                revision, _, name = name.partition("/")
                self.body = files.get(f"{repository}@{revision}", files.get(repository, {})).get(name)
                fetched.extend([name] if self.command == "GET" and name else [])
            self.send_response(200 if self.body else 404)
            self.body = self.body or b""
            tag = hashlib.sha256(self.body).hexdigest()[:40]
            for key, value in {"X-Repo-Commit": COMMIT, "ETag": tag, "Content-Length": len(self.body)}.items():
                self.send_header(key, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield files, {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}, fetched
        server.shutdown()


@pytest.mark.needs("llama-server")
def test_a_file_on_the_hub_is_fetched_alone_and_goes_by_its_own_type(command, hub, chat_model, ggufs):
    (files, env, fetched), reference, file = hub, chat_model, ggufs["Q4_0"]
    files["a/b"] = {"m-Q4_0.gguf": file.read_bytes(), "m-Q8_0.gguf": b"GGUF", "other/mmproj-F16.gguf": b"GGUF"}
    several = command("check", reference, "a/b", "--static", env=env)
    lines = [line.split("#")[0].strip() for line in several.stderr.splitlines()[1:]]
    assert (several.returncode, fetched) == (2, [])
    assert lines == [f"harness check {reference} a/b/m-{kind}.gguf --static" for kind in ("Q4_0", "Q8_0")]

    done = command("check", reference, "a/b:q4_0", env=env)
    assert (done.returncode, fetched, "int8" in done.stdout + done.stderr) == (0, ["m-Q4_0.gguf"], False), done.stdout
    assert re.match(r"\nPASS.* · a/b:q4_0 \(Q4_0\)\n", done.stdout) and "The engine is llama.cpp" in done.stdout
    assert command("check", reference, "a/b/m-Q4_0.gguf", "--static", env=env | {"HF_HUB_OFFLINE": "1"}).returncode == 0


@pytest.mark.slow
def test_a_checkpoint_at_a_revision_has_the_shards_of_its_index_and_its_recipe(command, hub, chat_model):
    (files, env, fetched), own = hub, {file.name: file.read_bytes() for file in chat_model.iterdir()}
    index = json.dumps({"metadata": {}, "weight_map": {"lm_head.weight": "layers-0.safetensors"}}).encode()
    own |= {"layers-0.safetensors": own.pop("model.safetensors"), "model.safetensors.index.json": index}
    files["a/b@v2"] = own | {"recipe.yaml": b"stage: {}", "consolidated.safetensors": b"other"}
    done = command("check", chat_model, "hf.co/a/b@v2", "--static", env=env)
    assert (done.returncode, set(fetched)) == (0, {*own, "recipe.yaml"}), done.stdout + done.stderr


def test_a_missing_extra_is_found_before_any_download(command, hub, tmp_path):
    files, env, fetched = hub
    files["a/b"] = {"onnx/model.onnx": b"x", "config.json": b"{}"}
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(onnx=None)")
    done = command("check", "c/d", "a/b", env=env | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"})
    assert (done.returncode, "[onnx]" in done.stderr, fetched) == (2, True, []), done.stderr


def test_a_file_on_the_hub_is_fetched_with_the_mmproj_file_of_its_own_folder():
    files = ["m-Q4_0.gguf", "mmproj-F16.gguf", "text/m-Q8_0.gguf"]
    assert registry.find("llama.cpp").models_among(files) == {files[0]: files[:2], files[2]: files[2:]}


def test_each_engine_takes_only_its_own_files_of_a_repository():
    graphs = [
        f"onnx/{x}{y}.onnx" for x in ("encoder_model", "decoder_model", "decoder_model_merged") for y in ("", "_q4")
    ]
    files = [
        "README.md",
        "config.json",
        "model.safetensors",
        "pytorch_model.bin",
        "ct2/model.bin",
        "ct2/vocabulary.json",
    ]
    files += [*graphs, "onnx/encoder_model.onnx_data", "q/m-00001-of-00002.gguf", "q/m-00002-of-00002.gguf"]
    found = {x: set(y) for engine in registry.engines().values() for x, y in engine.models_among(files).items()}
    assert found == {
        "ct2/model.bin": {"ct2/model.bin", "ct2/vocabulary.json"},
        "model.safetensors": {"model.safetensors", "config.json"},
        "q/m-00001-of-00002.gguf": {"q/m-00001-of-00002.gguf", "q/m-00002-of-00002.gguf"},
        graphs[4]: {graphs[4], graphs[0], "onnx/encoder_model.onnx_data", "config.json"},
        graphs[5]: {graphs[5], graphs[1], "config.json"},
    }


def test_a_failure_says_the_verdict_then_what_is_wrong_then_what_to_do(call, folders, tmp_path):
    reference, converted = folders(LLAMA)
    other = edited_checkpoint(reference, tmp_path / "other", config={"hidden_act": "gelu"})
    lines = call("check", other, converted).stdout.strip().splitlines()
    assert (lines[0].startswith("FAIL other · "), "not the same model" in lines[1] or "not answer as" in lines[1]) == (
        True,
        True,
    )
    starts = [line.split(":")[0].strip() for line in lines]
    assert starts.index("Cause") < starts.index("Fix (tested)") < starts.index("Again") and not re.search(
        r"\[\w+\]", "".join(lines)
    )


def test_check_names_a_cheap_cause_by_itself(pool, settings, capsys):
    fault = next(fault for fault in FAULTS if fault.backend.endswith(":WrongWhenAlone"))
    case = pool.wait(planted_case(fault, settings.report_dir.parent, pool, settings))
    show_report(run_and_name_causes(Run(pool, settings), case))
    shown = capsys.readouterr().out
    assert "Cause: All logits are multiplied" in shown and "Clue: The fault shows only" in shown, shown
    assert "Find the cause" not in shown


@pytest.mark.parametrize("content", ["null", "[]"])
def test_a_generation_config_that_is_no_table(call, folders, tmp_path, content):
    shutil.copytree(folders(LLAMA)[0], tmp_path / "m")
    (tmp_path / "m/generation_config.json").write_text(content)
    done = call("check", "m")
    assert (done.returncode, "generation_config.json is not a JSON object" in done.stderr) == (2, True)


def test_a_path_that_is_not_utf_8(command, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats/report-1", tmp_path / "reports/latest")
    done = command("check", os.fsdecode(b"caf\xe9"))
    assert (done.returncode, "is not UTF-8" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert "is not UTF-8" in load_report(tmp_path / "reports/latest").errors[0]


def test_a_file_in_the_references_place(call, tmp_path):
    (tmp_path / "m.gguf").touch()
    done = call("check", "m.gguf")
    assert (done.returncode, "m.gguf is a file. Name the original model first" in done.stderr) == (2, True)


def test_a_files_type_given_as_a_dtype(call):
    done = call("check", "a/b", "--dtypes", "Q4_K_M")
    assert (done.returncode, "To run a quantized file as it is, write int8" in done.stderr) == (2, True)


def test_a_static_pass_names_a_cached_model_and_says_first_that_no_number_was_seen(call, folders, tmp_path):
    reference, converted = folders(LLAMA)
    cached = shutil.copytree(reference, tmp_path / "models--owner--my-model/snapshots" / COMMIT)
    lines = call("check", cached, converted, "--static").stdout.splitlines()
    assert lines[1].startswith("PASS my-model · ")
    assert lines[2] == "  Its files show no fault. The model was not run."
    assert "the numbers that it computes" in lines[3]
    assert load_report(tmp_path / "reports/latest").cells[0].case == COMMIT
    assert "A pass on the CPU" not in (tmp_path / "reports/latest/summary.md").read_text()


def test_a_static_failure_shows_no_device_and_says_that_explain_runs_the_model(call, folders, copy_of):
    tensor_in(folder := copy_of(LLAMA), "decoder/layer_norm/gamma")[:] *= 2
    lines = call("check", folders(LLAMA)[0], folder, "--static").stdout.splitlines()
    assert ["precision", "ranks", "verdict"] in [line.split() for line in lines]
    assert lines[-1].startswith("To run the model too")


def test_errors_have_one_unit_and_a_failure_with_right_numbers_has_no_figures(run, capsys):
    variants = {
        "sound": {"backend": "ctranslate2"},
        "slips": {"backend": "tests.planted.engines:Int4", "load": {"norm": 1.001}},
        "stops": {"backend": "tests.planted.engines:StopsOneShort", "load": {"engine": "transformers"}},
    }
    show_report(run(LLAMA, variants))
    rows = {line.split()[0]: line.split()[4:] for line in capsys.readouterr().out.splitlines() if " cpu " in line}
    assert re.fullmatch(r"0\.\d\d×", rows["sound"][1]) and re.fullmatch(r"[1-9][\d.,]*×", rows["slips"][2]), rows
    assert rows["stops"] == ["FAIL", "mismatch"]


def test_advice_names_the_flag_that_was_given(call, folders):
    done = call("check", folders(LLAMA)[0], "--long-cap", "5")
    assert (done.returncode, "--long-cap" in done.stderr, "long_cap" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(("name", "row"), [("p.txt", "a b"), ("p.jsonl", '"a b"'), ("p.csv", "prompt\na b")])
def test_a_markdown_fence_is_no_prompt(tmp_path, name, row):
    (tmp_path / name).write_text(f"```{name[2:]}\n{row}\n```\n")
    assert [each.prompt for each in read_rows(tmp_path / name)] == ["a b"]


def test_an_adapter_whose_base_is_gated_names_the_base(tmp_path, monkeypatch):
    class GatedRepoError(OSError):
        pass

    def gated(*_):
        raise GatedRepoError("401 Client Error")

    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "a/base"}')
    monkeypatch.setattr(fetch, "commit_of", gated)
    job = fetch.Fetch(model=str(tmp_path), local=True, revision=None, weights=True, digests="", assembled="")
    with pytest.raises(fetch.Unsupported, match="needs its base model. a/base is gated. Accept its terms"):
        fetch._model(None, job)


def test_a_name_keeps_its_spelling_at_the_start_of_a_sentence():
    said = ["alignment_heads is odd", "vLLM is odd", "log-probabilities are odd", "it is odd."]
    assert [sentence(text)[:3] for text in said] == ["ali", "vLL", "Log", "It "]
