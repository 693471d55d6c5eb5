"""Each key that is listed as harmless is changed, and the real library says that nothing moves."""

import importlib
import json
import pkgutil
import shutil
from random import Random

import numpy as np
import pytest

import harness.engines
import harness.inventory
from harness.core.harmless import HarmlessKeys
from harness.engines.llama_cpp.file import read_gguf
from harness.inventory import generation
from tests.helpers import artifact_of
from tests.libraries import behaviour, moved
from tests.models import BERT, GPT2, MIXTURE, T5
from tests.planted.checkpoints import edit_json, rewrite_model
from tests.planted.one_item import changed, in_export, in_gguf

# For a key that the file does not have yet, where the library checks its type.
VALUES = {
    "drop": 0.3,
    "_coef": 0.5,
    "_range": 0.5,
    "threshold": 0.5,
    "output_": True,
    "return_dict": True,
    "schedule": "heuristic",
}
VALUES |= {"use_cache": False, "_file": "elsewhere.json", "local": True, "name": "x", "_version": "1.2.3"}


def lists():
    packages = (harness.inventory, harness.engines)
    names = [x.name for package in packages for x in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    modules = [importlib.import_module(x) for x in names if "inventory" in x or x.endswith(".artifact")]
    return {x.place: x for module in modules for x in vars(module).values() if isinstance(x, HarmlessKeys)}


def in_json(name):
    def other(key, value):
        usual = next((value for part, value in VALUES.items() if part in key), 7)
        return usual if value is None or (value != usual and type(value) is type(usual)) else changed(value, Random(0))

    return lambda folder, keys: edit_json(
        folder / name, lambda x: x.update({key: other(key, x.get(key)) for key in keys})
    )


def as_files(folder, keys):
    for key in keys:
        (folder / (f"notes{key}" if key in (".md", ".png", ".jpg", ".pdf") else key)).write_text('{"a": 1}')


def as_scalars(folder, keys):
    rewrite_model(folder, lambda tensors: tensors.update({f"decoder/{key}": np.array(0, np.int16) for key in keys}))


def as_metadata(folder, keys):
    in_export(folder, lambda model: [model.metadata_props.add(key=key, value="x") for key in keys])


def as_gguf_keys(folder, keys):
    given = read_gguf(folder / "model.gguf").metadata
    values = {key: given.get(key, 300 if key.endswith(("_id", "count")) else "x") for key in keys}
    in_gguf(
        folder, metadata={key: 3 if key == "general.file_type" else changed(x, Random(0)) for key, x in values.items()}
    )


# By a list's place: how its keys are changed, and the libraries and models that are asked. None is the chat model.
EVERY_LIBRARY = [("transformers", None), ("ctranslate2", None), ("onnxruntime", None)]
TRIALS = {
    "config.json": (in_json("config.json"), [("transformers", x) for x in (None, BERT, GPT2, T5, MIXTURE)]),
    "generation_config.json": (in_json("generation_config.json"), [("transformers", None)]),
    "tokenizer_config.json": (in_json("tokenizer_config.json"), [("transformers", None)]),
    "files": (as_files, EVERY_LIBRARY),
    "files of an export": (as_files, [("onnxruntime", None)]),
    "a graph's metadata": (as_metadata, [("onnxruntime", None)]),
    "model.bin": (as_scalars, [("ctranslate2", T5)]),
    "a converted config.json": (in_json("config.json"), [("ctranslate2", None)]),
    "GGUF": (as_gguf_keys, [("llama.cpp", None)]),
}


def test_every_list_has_a_trial():
    assert lists().keys() == TRIALS.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "library", "architecture"),
    [
        pytest.param(
            *(place, library, model),
            marks=[pytest.mark.needs("llama.cpp", "llama-server")] if library == "llama.cpp" else [],
            id=f"{place}-{library}-{model['model_type'] if model else 'chat'}",
        )
        for place, (_, targets) in TRIALS.items()
        for library, model in targets
    ],
)
def test_nothing_moves(pool, settings, script, chat_model, tmp_path, place, library, architecture):
    reference = {"architecture": architecture} if architecture else {"model": str(chat_model)}
    _, sound = pool.wait(artifact_of(reference, {"backend": library}, pool, settings))
    TRIALS[place][0](folder := shutil.copytree(sound, tmp_path / "changed"), list(lists()[place].reasons))
    before, after = (behaviour(script, library, each, tmp_path) for each in (sound, folder))
    assert (before.get("refused"), after.get("refused"), moved(before, after, by=0)) == (None, None, [])


def test_the_decoding_defaults_are_those_of_transformers(script, tmp_path):
    program = """
import json, pathlib, sys, transformers
config = transformers.GenerationConfig
pathlib.Path(sys.argv[1]).write_text(json.dumps(config().to_dict() | config._get_default_generation_params()))
"""
    script(program, file := tmp_path / "defaults.json")
    theirs = json.loads(file.read_text())
    assert {key: theirs[key] for key in generation.DEFAULTS} == generation.DEFAULTS
