"""Whisper, translation, encoders, chat, and models of a user's own."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import soundfile
import soxr

from harness.backends import audio
from harness.golden.golden import load_golden, save_golden
from harness.support.errors import HarnessError
from harness.support.files import digest
from tests.helpers import probes, verdicts
from tests.models import BERT, GPT2, LLAMA, M2M, WHISPER
from tests.planted.checkpoints import edit_json, edited_checkpoint

CT2 = {"backend": "ctranslate2"}
HF = {"backend": "transformers"}
CLIP = audio.clip(audio.BUILT_IN, {})


@pytest.fixture
def recorded(run, tmp_path):
    """Runs, and also returns the golden."""

    def run_case(model, variants, inputs):
        folder = tmp_path / "goldens" / digest([model, inputs])
        report = run(model, variants, inputs=inputs, goldens=folder)
        return report, load_golden(next(folder.iterdir()))

    return run_case


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("whisper", {"greedy", "timestamps", "language", "beam"}),
        *((name, {"greedy", "stopping", "beam"}) for name in ("marian", "m2m_100", "mbart", "bart", "pegasus")),
        *((name, {"pooled"}) for name in ("bert", "roberta")),
        *((name, set()) for name in ("distilbert", "xlm-roberta")),
    ],
)
@pytest.mark.slow
def test_a_miniature_of_each_family_passes(run, family, own):
    inputs = {"target_language": "de"} if family in ("m2m_100", "mbart") else {}
    variants = {"ct2": CT2 | {"dtypes": ["float32", "int8"]}, "whole": HF}
    report = run({"model_type": family}, variants, inputs=inputs | {"max_new_tokens": 8}, miniature=True)
    assert set(verdicts(report).values()) == {"pass"}
    assert report.cells[0].not_examined == []
    passed = {name for name, verdict in probes(report.cells[0]).items() if verdict == "pass"}
    assert passed - {"forward", "long-forward"} == own | {
        *["audit", "weights", "settings", "batched", "random", "single", "concurrent", "long", "repeated"]
    }


@pytest.mark.parametrize(
    ("name", "rate", "error"), [("a.wav", 44100, 0.01), ("a.flac", 48000, 0.01), ("a.mp3", 22050, 0.3)]
)
def test_audio_of_any_format_rate_and_channels(tmp_path, name, rate, error):
    mono = soxr.resample(CLIP / 32768, audio.RATE, rate)
    soundfile.write(tmp_path / name, np.stack([mono * 1.2, mono * 0.8], axis=1), rate)
    read = audio.read_audio(tmp_path / name)
    assert abs(len(read) - len(CLIP)) <= 1
    assert np.std(read[:50_000] - CLIP[:50_000]) < error * np.std(CLIP)


def test_what_is_not_audio_is_refused(tmp_path):
    (tmp_path / "text.wav").write_text("hello")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "long.wav", np.zeros(601_000), 1000)
    for name, message in (("text", "cannot be read as audio"), ("empty", "holds no sound"), ("long", "limit is 600")):
        with pytest.raises(HarnessError, match=message):
            audio.read_audio(tmp_path / f"{name}.wav")


def test_the_built_in_clip_is_frozen():
    assert digest(CLIP.tolist()) == "94b1dd14b8b247049d15c0364ad4eb76"


@pytest.mark.parametrize("mels", [80, 128])
def test_features_are_those_of_transformers(mels):
    from transformers import WhisperFeatureExtractor

    (expected,) = WhisperFeatureExtractor(mels)(CLIP / 32768, sampling_rate=audio.RATE).input_features
    assert np.abs(audio.log_mel(CLIP, mels, 3000) - expected).max() < 1e-3


def test_long_audio_is_checked_whole_and_travels_in_the_golden(recorded, tmp_path):
    soundfile.write(tmp_path / "long talk.flac", np.tile(CLIP, 2), audio.RATE)
    report, golden = recorded(WHISPER, {"x": CT2}, {"audio": str(tmp_path / "long talk.flac"), "max_new_tokens": 4})
    assert report.exit_status == 0
    assert [entry.text for entry in golden.group("text")] == ["long talk.flac, from 0 s", "long talk.flac, from 4 s"]
    assert np.array_equal(np.concatenate([golden.clips["clip 1"], golden.clips["clip 2"]]), np.tile(CLIP, 2))


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (WHISPER, {"prompts": "Hello"}, "takes audio, not text"),
        (WHISPER, {"target_language": "de"}, "only into English"),
        (LLAMA, {"audio": str(Path(audio.__file__).with_name("speech.wav"))}, "takes text, not audio"),
        (LLAMA, {"target_language": "de"}, "Only translation and speech models take languages"),
        (BERT, {"prompts": "word " * 600}, "has 600 tokens, but the model takes 512"),
    ],
)
def test_inputs_of_the_wrong_task_are_refused(run, model, inputs, message):
    with pytest.raises(HarnessError, match=message):
        run(model, {"x": HF}, inputs=inputs)


def test_languages_go_through_a_real_nllb_tokenizer(run, recorded, folders, tmp_path):
    from transformers import NllbTokenizer

    model = edited_checkpoint(folders(M2M)[0], tmp_path / "nllb", config={"pad_token_id": 1, "eos_token_id": 2})
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *map(chr, range(97, 300))]
    tokenizer = NllbTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    tokenizer.save_pretrained(model)
    assert len(tokenizer) < M2M["vocab_size"]  # so the converter pads the vocabulary
    inputs = {"prompts": "abc", "source_language": "fra_Latn", "target_language": "deu_Latn", "max_new_tokens": 4}
    report, golden = recorded({"model": str(model)}, {"x": CT2, "y": HF}, inputs)
    assert set(verdicts(report).values()) == {"pass"}
    assert tokenizer.convert_ids_to_tokens([golden["prompt 1"].prompt[0], *golden.facts.prefix]) == [
        "fra_Latn",
        "deu_Latn",
    ]
    with pytest.raises(HarnessError, match="has no language 'de'. Did you mean deu_Latn?"):
        run({"model": str(model)}, {"x": HF}, inputs=inputs | {"target_language": "de"})


def test_messages_go_through_the_chat_template(run, recorded, folders, tmp_path):
    model = edited_checkpoint(folders(LLAMA)[0], tmp_path / "chat")
    inputs = {"prompts": [{"messages": [{"role": "user", "content": "▁7 ▁8"}]}, "▁7 ▁8"], "max_new_tokens": 2}
    with pytest.raises(HarnessError, match="has no chat template"):
        run({"model": str(model)}, {"x": HF}, inputs=inputs)
    (model / "chat_template.jinja").write_text("▁20 {{ messages[0].content }}{{ ' ▁21' * add_generation_prompt }}")
    report, golden = recorded({"model": str(model)}, {"x": HF}, inputs)
    assert (report.exit_status, [entry.prompt for entry in golden.group("text")]) == (0, [[20, 7, 8, 21], [7, 8]])


def test_added_tokens(run, recorded, folders, tmp_path):
    from transformers import AutoTokenizer

    def resize(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = np.concatenate([tensors[name], tensors[name][100:108] / 2])

    inputs, tokenizer = {"prompts": "▁5 <tool>", "max_new_tokens": 2}, AutoTokenizer.from_pretrained(folders(LLAMA)[0])
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(forgetful := edited_checkpoint(folders(LLAMA)[0], tmp_path / "forgetful"))
    with pytest.raises(HarnessError, match="resize_token_embeddings"):
        run({"model": str(forgetful)}, {"x": HF}, inputs=inputs)
    model = edited_checkpoint(forgetful, tmp_path / "tuned", weights=resize, config={"vocab_size": 520})
    report, golden = recorded({"model": str(model)}, {"x": CT2}, inputs)
    assert (report.exit_status, golden["prompt 1"].prompt, golden.facts.width) == (0, [5, 512], 513)


def test_an_encoder_without_a_pooler_is_not_held_to_a_random_one(recorded, folders, tmp_path):
    def drop(tensors):
        del tensors["pooler.dense.weight"], tensors["pooler.dense.bias"]

    model = edited_checkpoint(folders(BERT)[0], tmp_path / "plain", weights=drop)
    report, _ = recorded({"model": str(model)}, {"x": CT2}, {"prompts": "▁5 ▁6"})
    assert (report.exit_status, probes(report.cells[0])["pooled"]) == (0, "skip")


def test_an_adapter_without_a_base_is_refused_by_name(run, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    safetensors.numpy.save_file({}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(HarnessError, match="is an adapter, and .* has no base_model_name_or_path"):
        run({"model": str(tmp_path)}, {"x": CT2})


def test_a_models_own_code_runs_only_when_asked(run, folders, tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model = edited_checkpoint(folders(GPT2)[0], tmp_path / "own", config={"model_type": "own", "auto_map": classes})
    (model / "own.py").write_text(
        f"import transformers\nopen({json.dumps(str(tmp_path / 'ran'))}, 'w').close()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    inputs = {"prompts": "▁5 ▁6", "max_new_tokens": 2}
    with pytest.raises(HarnessError, match="brings its own code.*trust_remote_code"):
        run({"model": str(model)}, {"x": HF}, inputs=inputs)
    assert not (tmp_path / "ran").exists()
    assert run({"model": str(model), "trust_remote_code": True}, {"x": HF}, inputs=inputs).exit_status == 0
    assert (tmp_path / "ran").exists()


def test_other_ids_under_another_transformers_are_a_mismatch(run, folders, tmp_path):
    """The golden is made to stand for a release whose tokenizer dropped the second word."""
    model = edited_checkpoint(folders(LLAMA)[0], tmp_path / "model")
    edit_json(model / "config.json", lambda config: config.update(unrelated=1))

    def tokenizer_line(prompt, golden=None):
        options = {"inputs": {"prompts": prompt, "max_new_tokens": 2}, "goldens": tmp_path / prompt}
        run({"model": str(model)}, {"x": CT2}, **options)
        own = load_golden(path := next((tmp_path / prompt).iterdir()))
        older = replace(own.provenance, versions={"transformers": "4.0.0"})
        save_golden(replace(golden or own, provenance=older), path)
        return run({"model": str(model)}, {"x": CT2}, **options).cells[0], own

    same, golden = tokenizer_line("▁5 ▁7")
    assert (same.verdict, probes(same)["tokenizer"]) == ("pass", "pass")
    other, _ = tokenizer_line("▁5 ▁6 ▁7", golden)
    assert other.verdict == "mismatch"
    assert other.where == 'In prompt 1: the tokens [" ▁7"] expected, [" ▁6", " ▁7"] here.'
