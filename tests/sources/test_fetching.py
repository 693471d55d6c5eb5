"""Checkpoints as they are published, and folders as other converters write them."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from harness.core.step import Context
from harness.reference.fetch import Fetch, fetch
from harness.support.errors import HarnessError
from tests.models import LLAMA, T5
from tests.planted.checkpoints import edit_json, edited_checkpoint

CT2 = {"backend": "ctranslate2"}


def test_shards_of_any_name_and_a_target_vocabulary_are_downloaded(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    shards = ["model_00001-of-00002.safetensors", "part[2].safetensors"]
    hub = dict.fromkeys(["config.json", "target_vocab.json", "unused.safetensors", *shards], "{}")
    hub["model.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(shards))})

    def download(model, revision, patterns):
        (folder := tmp_path / "commit").mkdir(exist_ok=True)
        for name in filter_repo_objects(hub, allow_patterns=list(patterns)):
            (folder / name).write_text(hub[name])
        return folder

    monkeypatch.setattr("harness.reference.fetch._download", download)
    context = Context(folder=tmp_path, rank=0, ranks=1, threads=1, device="cpu", shared_gpu=False, timeout=1)
    folders = {"digests": str(tmp_path), "assembled": str(tmp_path)}
    found = fetch(Fetch(model="a/b", local=False, revision=None, weights=True, **folders)).run(context)
    assert {path.name for path in (tmp_path / "commit").iterdir()} == hub.keys() - {"unused.safetensors"}
    assert {"weights", "target vocabulary"} < found.fingerprint.keys()


def test_a_mirror_whose_branch_is_ahead_of_its_files_gives_the_commit_that_from_pretrained_loads(tmp_path):
    served, ahead = "a" * 40, "b" * 40
    pages = {
        "/api/models/a/b/revision/main": {"id": "a/b", "sha": ahead},
        f"/api/models/a/b/tree/{served}": [{"type": "file", "path": "config.json", "size": 2, "oid": "c" * 40}],
        "/a/b/resolve/main/config.json": {},
    }

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = pages.get(self.path.partition("?")[0])
            self.body = json.dumps(page).encode()
            self.send_response(404 if page is None else 200)
            for name, value in {"X-Repo-Commit": served, "ETag": "c" * 40, "Content-Length": len(self.body)}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        program = "from harness.reference.fetch import _download; print(_download('a/b', None, ('*.json',)).name)"
        done = subprocess.run([sys.executable, "-c", program], env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    assert done.stdout.strip() == served, done.stderr


@pytest.mark.parametrize(
    ("quantization", "said"),
    [
        ({"quant_method": "quanto"}, "quantized with quanto.*Name the model that it was made from.*install"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, r"takes not_installed.*\[checkpoints\]"),
    ],
)
def test_a_quantized_reference_is_refused_before_its_weights_are_asked_for(
    run, folders, tmp_path, monkeypatch, quantization, said
):
    monkeypatch.setattr("harness.weights.schemes.native.BitsAndBytes.package", "not_installed")
    model = edited_checkpoint(folders(LLAMA)[0], tmp_path / "model", config={"quantization_config": quantization})
    (model / "model.safetensors").unlink()
    with pytest.raises(HarnessError, match=said):
        run({"model": str(model)}, {"x": CT2})


@pytest.mark.parametrize(("key", "verdict"), [("add_source_eos", "pass"), ("add_source_bos", "mismatch")])
def test_a_folder_that_adds_source_tokens_itself_must_add_the_tokenizers(run, folders, tmp_path, key, verdict):
    folder = shutil.copytree(folders(T5)[1], tmp_path / "folder")
    edit_json(folder / "config.json", lambda config: config.update({key: True}))
    inputs = {"prompts": ["▁5 ▁6 </s>", "▁7 </s>"], "max_new_tokens": 4}
    (cell,) = run({"model": str(folders(T5)[0])}, {"x": CT2 | {"path": str(folder)}}, inputs=inputs).cells
    assert cell.verdict == verdict
    assert any("to each source itself" in note for note in cell.notes)
