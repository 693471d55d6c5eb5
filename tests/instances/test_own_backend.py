"""The ONNX backend of the docs, that very file."""

import shutil

import pytest

from harness.case.case import load_case
from tests.conftest import ROOT
from tests.helpers import probes, write_case
from tests.models import GPT2
from tests.planted.checkpoints import edited_checkpoint

EXPORT = """
import sys, torch, transformers

class Logits(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")

    def forward(self, ids):
        length = ids.shape[1]
        mask = torch.full((length, length), -1e30).triu(1)[None, None]
        return self.model(ids, attention_mask=mask, position_ids=torch.arange(length)[None], use_cache=False).logits

for path in sys.argv[1:]:
    torch.onnx.export(
        Logits(path).eval(), torch.ones(2, 5, dtype=torch.long), f"{path}/model.onnx", dynamo=False,
        input_names=["input_ids"], output_names=["logits"], dynamic_axes={"input_ids": [0, 1], "logits": [0, 1]},
    )
"""


@pytest.mark.slow
def test_the_onnx_backend_by_its_class_and_by_an_entry_point(run, folders, tmp_path, script):
    sound = edited_checkpoint(folders(GPT2)[0], tmp_path / "sound")
    wrong = edited_checkpoint(sound, tmp_path / "wrong", config={"activation_function": "gelu"})
    script(EXPORT, sound, wrong)
    variants = {
        "sound": {"backend": "onnx_backend:OnnxDecoder", "path": "../sound", "dtypes": ["float32", "int8"]},
        "wrong": {"backend": "onnx", "path": "../wrong"},
    }
    case = write_case(tmp_path, "x", reference={"architecture": GPT2}, variants=variants)
    source = shutil.copy(ROOT / "docs/onnx_backend.py", case.parent)
    (installed := case.parent / "engine-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: engine\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[harness.backends]\nonnx = onnx_backend:OnnxDecoder\n")

    cells = run(load_case(case)).cells
    assert [cell.verdict for cell in cells] == ["pass", "skip", "drift"]
    assert [name for name, verdict in probes(cells[0]).items() if verdict == "skip"] == ["audit", "beam"]
    assert (tmp_path / source).read_text().count("\n") < 100
