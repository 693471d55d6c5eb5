"""`harness fix`, and the tested advice that leads to it."""

import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest

from harness.engines.llama_cpp.file import read_gguf
from harness.support.files import stamp
from tests.helpers import artifact_of, case_of
from tests.models import LLAMA, T5, WHISPER
from tests.planted.artifacts import OF_FILES, edited_gguf, planted_artifact
from tests.planted.checkpoints import edit_json, edit_vocabulary, edited_checkpoint, rewrite_model, swap
from tests.programs import thorough
from tests.servers.running import LLAMA_CPP

SHORT = ("--max-new-tokens", 4, "--long-cap", 128)


def in_json(name, **values):
    return lambda folder: edit_json(folder / name, lambda table: table.update(values))


@pytest.fixture
def followed(call, tmp_path):
    """Checks a wrong artifact, runs the command that its result gives, and checks what that wrote."""

    def follow(reference, wrong, *flags):
        before = stamp([wrong, *wrong.rglob("*")])
        first = call("check", reference, wrong, *SHORT, *flags)
        assert (first.returncode, "Fix (tested): " in first.stdout) == (1, True), first.stdout
        command = shlex.split(re.search(r"^ +harness (fix .*)$", first.stdout, re.M)[1])
        fixed = call(*command)
        assert (fixed.returncode, "Changed: " in fixed.stdout) == (0, True), fixed.stdout + fixed.stderr
        assert call("check", reference, command[-1], *SHORT, *flags).returncode == 0
        assert stamp([wrong, *wrong.rglob("*")]) == before and not list(tmp_path.glob(".harness-fix*"))
        assert not any(path.is_symlink() for path in (tmp_path / command[-1]).rglob("*"))
        return " ".join(first.stdout.split())

    return follow


def with_a_wrong_base(folder):
    rewrite_model(folder, lambda x: [x[name].fill(5e5) for name in x if name.endswith("rotary_base")])


@pytest.mark.parametrize(
    ("plant", "said"),
    [
        (with_a_wrong_base, "set rotary_base in model.bin to 10,000"),
        pytest.param(in_json("config.json", eos_token="<|im_start|>"), 'to "<|im_end|>"', marks=pytest.mark.slow),
        pytest.param(
            lambda x: edit_vocabulary(x, lambda y: swap(y, 900, 901)), "2 wrong tokens", marks=pytest.mark.slow
        ),
    ],
)
def test_a_ctranslate2_folder(followed, folders, chat_model, tmp_path, plant, said):
    plant(folder := shutil.copytree(folders({"model": str(chat_model)})[1], tmp_path / "model"))
    assert said in followed(chat_model, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "said"),
    [
        (in_json("config.json", sliding_window=16), "set sliding_window in config.json"),
        thorough(in_json("generation_config.json", repetition_penalty=1.3), "replace generation_config.json"),
        (in_json("tokenizer_config.json", chat_template="{{ messages[0].content }}"), "(tokenizer_config.json)"),
    ],
)
@pytest.mark.parametrize("backend", ["transformers", "onnxruntime"])
def test_the_side_files_of_a_checkpoint_and_of_an_export(
    followed, chat_model, pool, settings, tmp_path, backend, plant, said
):
    sound = pool.wait(artifact_of({"model": str(chat_model)}, {"backend": backend}, pool, settings))[1]
    folder = shutil.copytree(sound, tmp_path / "model")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if "chat_template" not in json.loads((folder / "tokenizer_config.json").read_text()):
        shutil.copy(chat_model / "tokenizer_config.json", folder)
    plant(folder)
    assert said.replace(")", "") in followed(chat_model, folder).replace("(tokenizer.json, ", "(")


@pytest.mark.parametrize(
    ("metadata", "said"),
    [
        ({"tokenizer.ggml.pre": "gpt-2"}, 'Cause: tokenizer.ggml.pre is "gpt-2", and should be "smollm"'),
        thorough({"tokenizer.ggml.add_bos_token": True}, "set tokenizer.ggml.add_bos_token to false"),
        ({"tokenizer.chat_template": None, "llama.rope.freq_base": 500.0}, "write the reference's chat template"),
        thorough(
            {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0}, "remove llama.rope.scaling.factor"
        ),
        thorough(
            {"tokenizer.ggml.eot_token_id": 260, "tokenizer.ggml.eos_token_id": 0}, "remove tokenizer.ggml.eot_token_id"
        ),
    ],
    ids=["pre-tokenizer", "BOS", "template and base", "scale", "stops"],
)
def test_a_gguf_file(followed, chat_model, ggufs, tmp_path, metadata, said):
    text = followed(chat_model, edited_gguf(ggufs["Q8_0"], tmp_path / "model.gguf", metadata=metadata))
    assert said in text and "onvert it again" not in text
    fixed, sound = (read_gguf(path).tensors for path in (tmp_path / "fixed-model.gguf", ggufs["Q8_0"]))
    assert all((fixed[name].mapped == tensor.mapped).all() for name, tensor in sound.items())


def test_the_cause_is_named_where_the_corrected_copy_is_still_too_coarse(call, chat_model, ggufs, tmp_path):
    wrong = edited_gguf(ggufs["Q4_0"], tmp_path / "model.gguf", metadata={"tokenizer.ggml.pre": "gpt-2"})
    said = " ".join(call("check", chat_model, wrong, *SHORT).stdout.split())
    assert ("Cause: tokenizer.ggml.pre" in said, "a finer type" in said, "(tested)" in said) == (True, True, False)


def test_a_split_gguf_file(call, chat_model, ggufs, tmp_path):
    wrong = edited_gguf(ggufs["Q8_0"], tmp_path / "whole.gguf", metadata={"tokenizer.ggml.pre": "qwen2"})
    line = [LLAMA_CPP / "llama-gguf-split", "--split-max-tensors", "12", wrong, tmp_path / "part"]
    subprocess.run(line, check=True, capture_output=True)
    done = call("fix", chat_model, "part-00001-of-00002.gguf", "--output", "fixed", *SHORT)
    assert (done.returncode, len(list((tmp_path / "fixed").iterdir()))) == (0, 2), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (T5 | {"layer_norm_epsilon": 1e-3}, "set layer_norm_epsilon in config.json to 0.001"),
        pytest.param(LLAMA | {"hidden_act": "gelu"}, 'set activation in model.bin to "gelu"', marks=pytest.mark.slow),
    ],
)
def test_an_option_that_the_converter_drops(cured, model, said):
    cure = cured(case_of(model)).cure
    assert (cure.is_tested, said in cure.text, cure.command) == (True, True, "")


@pytest.mark.slow
def test_an_end_token_that_every_side_file_has_wrong(cured, pool, settings, tmp_path):
    (fault,) = [x for x in OF_FILES if x.name == "the wrong end token"]
    variant = {"backend": "onnxruntime", "dtypes": ["float32"]}
    cure = cured(pool.wait(planted_artifact(fault, variant, tmp_path, pool, settings))).cure
    assert (cure.attempt, cure.is_tested) == ("fix", True)


@pytest.mark.slow
def test_whispers_lists(cured, copy_of):
    in_json("config.json", suppress_ids_begin=[7])(folder := copy_of(WHISPER))
    cell = cured(case_of(WHISPER, path=str(folder)))
    assert ("set suppress_ids_begin" in cell.cure.text, len(cell.causes)) == (True, 1)


def test_it_says_why_it_cannot_help_and_writes_nothing(call, chat_model, tmp_path):
    wrong = edited_checkpoint(chat_model, tmp_path / "a", weights=lambda x: x["model.norm.weight"].__imul__(1.1))
    for changes in ("Nothing was written", "so it was not kept"):
        done = call("fix", chat_model, wrong, "--output", "out", *SHORT)
        assert (done.returncode, changes in done.stdout, "the weights are wrong" in done.stdout) == (1, True, True)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "reports"]
        in_json("generation_config.json", top_k=3)(wrong)


def test_it_overwrites_nothing_and_leaves_the_original(call, chat_model, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "model")
    (tmp_path / "link").symlink_to("nowhere")
    for output, said in {"model": "exists", "link": "exists", "model/x": "lies inside", "no/x": "no folder"}.items():
        done = call("fix", chat_model, model, "--output", output)
        assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    assert call("fix", chat_model, "http://127.0.0.1:1", "--output", "x").returncode == 2


def test_a_fresh_conversion_is_advised_only_if_it_passes(cured, copy_of):
    def stale(model):
        folder = copy_of(model, model["hidden_act"] + str(len(model)))
        rewrite_model(folder, lambda tensors: tensors["decoder/layer_norm/gamma"].__imul__(2))
        return cured(case_of(model, path=str(folder)))

    sound, ignored = (stale(LLAMA | {"hidden_act": name}) for name in ("silu", "gelu"))
    assert (sound.cure.attempt, sound.cure.is_tested) == ("conversion", True)
    assert (ignored.cure, "conversion" in ignored.tried) == (None, True)


FOR_TOOLS = "{{ tools | tojson }}{% for message in messages %}{{ message.content + pad_token }}{% endfor %}"


def with_a_template_for_tools(model, folder):
    shutil.copytree(model, folder)
    default = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(default)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(FOR_TOOLS)
    return folder


@pytest.mark.slow
def test_a_checkpoint_gets_the_template_for_tools_that_it_lacks(followed, chat_model, tmp_path):
    followed(
        with_a_template_for_tools(chat_model, tmp_path / "reference"), shutil.copytree(chat_model, tmp_path / "model")
    )
    assert (tmp_path / "fixed-model/additional_chat_templates/tool_use.jinja").read_text() == FOR_TOOLS


def test_a_gguf_file_gets_it_too_with_the_token_that_llama_cpp_does_not_give(followed, chat_model, ggufs, tmp_path):
    followed(with_a_template_for_tools(chat_model, tmp_path / "reference"), ggufs["F32"])
    written = read_gguf(tmp_path / "fixed-F32.gguf").metadata["tokenizer.chat_template.tool_use"]
    assert written == '{% set pad_token = "<|im_end|>" %}' + FOR_TOOLS


@pytest.mark.slow
def test_a_padded_vocabulary_is_kept_and_so_are_modes_and_dangling_links(call, chat_model, tmp_path):
    def pad(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = np.vstack([tensors[name], np.zeros((64, 64), np.float32)])

    folder = edited_checkpoint(chat_model, tmp_path / "model", config={"vocab_size": 49216}, weights=pad)
    in_json("generation_config.json", repetition_penalty=1.3)(folder)
    (folder / "README.md").symlink_to("nowhere")
    (folder / "config.json").chmod(0o600)
    done = call("fix", chat_model, folder, "--output", "fixed", "--skip", "beam", *SHORT)
    assert (done.returncode, done.stdout.count("Changed: ")) == (0, 1), done.stdout + done.stderr
    assert ((tmp_path / "fixed/config.json").stat().st_mode & 0o777, (tmp_path / "fixed/README.md").is_symlink()) == (
        0o600,
        True,
    )
