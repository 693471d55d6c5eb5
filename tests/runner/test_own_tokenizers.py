"""Tokenizer files that lie in a converted folder."""

import json
import shutil

import pytest

from harness.report.text import failure_text
from tests.helpers import artifact_of, probes
from tests.models import BERT
from tests.planted.checkpoints import edit_json, edited_checkpoint

FILES = ("tokenizer.json", "tokenizer_config.json")
INPUTS = {"prompts": ["Hello Paris"]}


def lowercasing_bert(folders, folder):
    """A seeded BERT with a real kind of tokenizer, whose config can overrule its tokenizer.json."""
    from tokenizers.implementations import BertWordPieceTokenizer

    model = edited_checkpoint(folders(BERT)[0], folder)
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    tokens += [f"unused{number}" for number in range(BERT["vocab_size"] - len(tokens))]
    BertWordPieceTokenizer({token: index for index, token in enumerate(tokens)}).save(str(model / FILES[0]))
    (model / FILES[1]).write_text(json.dumps({"tokenizer_class": "BertTokenizer", "do_lower_case": True}))
    return model


@pytest.mark.parametrize("backend", ["ctranslate2", "onnxruntime"])
@pytest.mark.slow
def test_they_are_held_to_the_references(run, folders, pool, settings, tmp_path, backend):
    model = lowercasing_bert(folders, tmp_path / "model")
    _, converted = pool.wait(artifact_of({"model": str(model)}, {"backend": backend}, pool, settings))
    edits = {
        "sound": (FILES[1], lambda _: None),
        "file": (FILES[0], lambda values: values["normalizer"].update(lowercase=False)),
        "config": (FILES[1], lambda values: values.update(do_lower_case=False)),
    }
    for name, (file, edit) in edits.items():
        shutil.copytree(converted, tmp_path / name)
        for each in FILES:
            shutil.copyfile(model / each, tmp_path / name / each)
        edit_json(tmp_path / name / file, edit)
    variants = {name: {"backend": backend, "path": str(tmp_path / name)} for name in edits}
    cells = run({"model": str(model)}, variants, inputs=INPUTS).cells
    assert [(x.verdict, probes(x)["tokenizer"]) for x in cells] == [("pass", "pass"), *[("mismatch", "mismatch")] * 2]
    assert ["tokenizer_config.json" in cell.reason for cell in cells] == [False, False, True]
    assert "as other tokens. Given the right tokens, no fault shows" in failure_text(cells[1])


def test_a_checkpoint_of_the_users_is_compared_in_the_same_way(run, folders, tmp_path):
    model = lowercasing_bert(folders, tmp_path / "model")
    sound, accents = (shutil.copytree(model, tmp_path / name) for name in ("sound", "accents"))
    edit_json(accents / FILES[1], lambda values: values.update(strip_accents=False))  # which no prompt shows
    variants = {x.name: {"backend": "transformers", "path": str(x)} for x in (sound, accents)}
    cells = run({"model": str(model)}, variants, inputs=INPUTS).cells
    assert [(cell.verdict, cell.broken_links) for cell in cells] == [("pass", set()), ("mismatch", {"tokenizer"})]
    assert "Grüße" in cells[1].where
