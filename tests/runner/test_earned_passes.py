"""Inputs that must not pass in silence, and ordinary ones that must not fail."""

import json
import shutil

import numpy as np
import pytest

from harness.report.terminal import show_report
from harness.report.text import failure_text
from harness.support.errors import HarnessError
from tests.helpers import probes, verdicts
from tests.models import BERT, GPT2, LLAMA, T5, WHISPER
from tests.planted.checkpoints import (
    edit_json,
    edit_vocabulary,
    edited_checkpoint,
    plant_nan,
    quantize,
    rewrite_model,
    split_vocabulary,
    swap,
    tensor_in,
)
from tests.planted.engines import SLIPS

CT2 = {"backend": "ctranslate2"}
HF = {"backend": "transformers"}
DROPS_A_WORD = {"type": "Replace", "pattern": {"String": "▁6"}, "content": ""}
METHODS = {
    "decoder": (LLAMA, ["logits", "generate"]),
    "encoder-decoder": (T5, ["logits", "generate"]),
    "encoder": (BERT, ["encode"]),
    "speech": (WHISPER, ["logits", "transcribe", "detect_language"]),
}


def served(backend, folder, **load):
    load = {"engine": "ctranslate2"} | load
    return {"backend": f"tests.planted.engines:{backend}", "path": str(folder), "load": load}


@pytest.mark.parametrize("task", METHODS)
@pytest.mark.slow
def test_a_backend_with_one_bad_method_never_passes_in_silence(run, folders, task):
    model, methods = METHODS[task]
    slips = [(method, slip) for method in methods for slip in SLIPS] + [("describe", x) for x in list(SLIPS)[:2]]
    variants = {f"{m}: {s}": served("OneBadMethod", folders(model)[1], method=m, slip=s) for m, s in slips}
    for cell in run(model, variants).cells:
        if cell.variant.endswith("unsupported"):
            assert cell.verdict in ("skip", "inconclusive"), cell.variant
        else:
            assert cell.verdict == ("crash" if cell.variant.endswith("raises") else "mismatch"), cell.variant
    with pytest.raises(HarnessError, match="describe.. returns a Loaded"):
        run(model, {"x": served("OneBadMethod", folders(model)[1], method="describe", slip="too many")})


@pytest.mark.parametrize(
    ("model", "backend"), [(GPT2, "LosesItsWay"), (T5, "LosesItsWay"), (WHISPER, "TranscribesNonsenseAfterATie")]
)
@pytest.mark.slow
def test_nonsense_after_a_tie_is_a_mismatch_in_int8(run, folders, model, backend):
    (cell,) = run(model, {"x": served(backend, folders(model)[1]) | {"dtypes": "int8"}}).cells
    assert (cell.verdict, probes(cell)["batched"], probes(cell)["greedy"]) == ("mismatch", "pass", "mismatch")
    assert model is WHISPER or "not the engine's own best" in cell.reason


def test_a_backend_that_answers_one_batch_is_inconclusive_until_its_gaps_are_accepted(run, folders, capsys):
    variants = {"x": served("AnswersOneBatch", folders(LLAMA)[1])}
    show_report(report := run(LLAMA, variants))
    shown, names = capsys.readouterr().out, [gap.name for gap in report.cells[0].not_examined]
    assert all(x in shown for x in ("CANNOT TELL", "random tokens, single requests", "(no more)", "--accept single"))
    show_report(accepted := run(LLAMA, variants, accept=names))
    assert "Not examined, and accepted: random tokens" in capsys.readouterr().out
    others = [run(LLAMA, variants, accept=names[1:]), run(LLAMA, variants, accept=names, strict=True)]
    assert [x.exit_status for x in (report, accepted, *others)] == [3, 0, 3, 3]


def test_health_comes_before_the_limit(run, folders, copy_of):
    edit_json((wrong_end := copy_of(LLAMA)) / "config.json", lambda config: config.update(eos_token="<s>"))
    variants = {
        "sound": served("StoredAsInt16", folders(LLAMA)[1]),
        "nan": served("NaNAndStoredAsInt16", folders(LLAMA)[1]),
        "audit": served("StoredAsInt16", wrong_end),
    }
    assert list(verdicts(run(LLAMA, variants)).values()) == ["inconclusive", "degenerate", "mismatch"]


def test_a_nan_weight_that_int8_absorbs_is_degenerate(run, copy_of):
    plant_nan(folder := copy_of(T5))
    (cell,) = run(T5, {"x": CT2 | {"path": str(folder), "dtypes": "int8"}}).cells
    assert (cell.verdict, "1 in encoder/layer_0/ffn/linear_0/weight" in cell.reason) == ("degenerate", True)


def test_a_shuffled_source_vocabulary_is_a_mismatch(run, copy_of):
    split_vocabulary(sound := copy_of(T5, "sound"))
    split_vocabulary(shuffled := copy_of(T5, "shuffled"), lambda tokens: swap(tokens, 300, 400))
    cells = run(T5, {name: CT2 | {"path": str(x)} for name, x in {"a": sound, "b": shuffled}.items()}).cells
    assert [cell.verdict for cell in cells] == ["pass", "mismatch"]
    assert "the source vocabulary differs" in cells[1].reason


@pytest.mark.parametrize(
    ("name", "change", "finding"),
    [
        ("generation_config.json", lambda x: x.update(eos_token_id=[1, 40]), "the EOS tokens are"),
        ("generation_config.json", lambda x: x.update(decoder_start_token_id=9), "the decoder's start token is"),
        ("tokenizer.json", lambda x: x.update(normalizer=DROPS_A_WORD), "its tokenizer gives other ids"),
    ],
)
def test_a_transformers_variants_own_files_are_audited(run, folders, tmp_path, name, change, finding):
    model = edited_checkpoint(folders(T5)[0], tmp_path / "own")
    (model / "generation_config.json").write_text('{"eos_token_id": 1, "decoder_start_token_id": 0}')
    edit_json(model / name, change)
    inputs = {"prompts": ["▁5 ▁6 </s>", "▁7 </s>"], "max_new_tokens": 4}
    (cell,) = run({"model": str(folders(T5)[0])}, {"x": HF | {"path": str(model)}}, inputs=inputs).cells
    assert (cell.verdict, finding in cell.reason) == ("mismatch", True), cell.reason


def test_a_declared_fault_excuses_no_other(run, folders, copy_of):
    def declaring(verdict, variant, **more):
        return variant | {"xfail": {"verdict": verdict, "reason": "Known.", **more}}

    tensor_in(drifting := copy_of(LLAMA, "a"), "decoder/layer_1/ffn/linear_1/weight")[0, 0] += 0.05
    shutil.copytree(drifting, both := drifting.with_name("b"))
    edit_json(both / "config.json", lambda config: config.update(eos_token="<s>"))
    edit_json((two := copy_of(LLAMA, "c")) / "config.json", lambda config: config.update(eos_token="<s>"))
    edit_vocabulary(two, lambda tokens: swap(tokens, 500, 501))
    variants = {
        "just that": declaring("drift", CT2 | {"path": str(drifting)}),
        "and an EOS token": declaring("drift", CT2 | {"path": str(both)}),
        "two in the audit": declaring("mismatch", CT2 | {"path": str(two)}),
        "and a wrong stop": declaring("drift", served("DriftsAndStopsShort", folders(LLAMA)[1])),
        "and drift": declaring("crash", served("RaisesInBeamsAndDrifts", folders(LLAMA)[1])),
        "in other probes": declaring("drift", CT2 | {"path": str(drifting)}, probes=["batched"]),
    }
    cells = run(LLAMA, variants).cells
    assert [cell.failed for cell in cells] == [False, True, True, True, True, True]
    assert "the EOS token is" in cells[1].reason and "Also: Log-probabilities" in failure_text(cells[1])


def test_a_junk_vocabulary_comes_before_the_crash_that_it_causes(run, copy_of):
    edit_vocabulary(folder := copy_of(WHISPER), lambda x: x.__setitem__(slice(None), [f"j{n}" for n in range(len(x))]))
    (cell,) = run(WHISPER, {"x": CT2 | {"path": str(folder)}}).cells
    text = failure_text(cell)
    assert text.splitlines()[2].startswith("  The vocabulary differs from the tokenizer's")
    assert ("Also: " in text, "Traceback" in text, 'File "' in text) == (True, False, False)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_folder_with_one_rounded_tensor_gets_that_tensors_noise(run, copy_of, dtype):
    name = "decoder/layer_0/self_attention/linear_0/weight"

    def round_one(tensors):
        quantize(tensors, name) if dtype == "int8" else tensors.update({name: tensors[name].astype(np.float16)})

    rewrite_model(sound := copy_of(LLAMA, "sound"), round_one)
    whole, mixed = run(LLAMA, {"a": CT2 | {"convert": {"quantization": dtype}}, "b": CT2 | {"path": str(sound)}}).cells
    assert (whole.verdict, mixed.verdict) == ("pass", "pass")
    # The limit follows the rounding closely, and does not merely cover it.
    assert 0.8 < mixed.probes[1].ratios["rms"] < 1.2


def test_a_folder_as_release_2_wrote_it(run, copy_of):
    def add_attributes(tensors):
        tensors |= {"with_source_eos": np.int8(1), "bos_token": np.frombuffer(b"<pad>", np.int8)}

    rewrite_model(folder := copy_of(T5), add_attributes, version=5)
    tokens = json.loads((folder / "shared_vocabulary.json").read_text())
    (folder / "shared_vocabulary.txt").write_bytes("".join(f"{token}\r\n" for token in tokens).encode())
    for name in ("config.json", "shared_vocabulary.json"):
        (folder / name).unlink()
    (cell,) = run(T5, {"x": CT2 | {"path": str(folder)}}).cells
    assert (cell.verdict, cell.stored) == ("pass", ["float32"]), cell.reason


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.bin", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer.*git lfs pull"),
        ("model.bin", b"PK\x03\x04" + bytes(99), "a zip archive.*Unpack"),
        ("model.bin", b"\n<!DOCTYPE html><html>", "a web page. Download the file itself"),
        ("vocabulary.json", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("vocabulary.json", b"null", "is not a list of tokens"),
        ("config.json", b"[]", "is not a JSON object"),
        ("config.json", b"[" * 99_999, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_not_what_it_claims(run, copy_of, name, content, message):
    ((folder := copy_of(LLAMA)) / name).write_bytes(content)
    with pytest.raises(HarnessError, match=f"{name} .*{message}"):
        run(LLAMA, {"x": CT2 | {"path": str(folder)}})


def test_a_source_of_only_the_end_token_is_named(run, folders):
    with pytest.raises(HarnessError, match='prompt 2, "</s>", has only special tokens'):
        run({"model": str(folders(T5)[0])}, {"x": CT2}, inputs={"prompts": ["▁5 </s>", "</s>"], "max_new_tokens": 2})


def test_a_converter_that_refuses_leaves_the_run_incomplete(run):
    olmo = {key: value for key, value in LLAMA.items() if key != "attention_bias"} | {"model_type": "olmo"}
    report = run(olmo, {"ct2": CT2, "whole": HF}, inputs={"prompts": "a b", "max_new_tokens": 2})
    assert (list(verdicts(report).values()), report.exit_status) == (["skip", "pass"], 3)
    assert (report.cells[0].skip_cause, report.incomplete) == (
        "engine",
        ["only the reference ran, against its own golden."],
    )


def test_a_key_that_no_model_reads_is_an_error(run):
    with pytest.raises(HarnessError, match="no model reads the key 'hiden_act'. Did you mean 'hidden_act'?"):
        run(LLAMA | {"hiden_act": "gelu"}, {"x": CT2})
    with pytest.raises(HarnessError, match="no model reads the key 'factro'"):
        run(LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "factro": 2.0}}, {"x": CT2})


def test_a_seeded_models_start_token_is_kept_and_what_is_not_is_named(run, folders, copy_of):
    model = T5 | {"decoder_start_token_id": 3, "forced_eos_token_id": 1, "intermediate_size": 8}
    edit_json((ignoring := copy_of(model)) / "config.json", lambda config: config.update(decoder_start_token="<pad>"))
    report = run(model, {"x": HF, "ignoring": CT2 | {"path": str(ignoring)}})
    assert json.loads((folders(model)[0] / "config.json").read_text())["decoder_start_token_id"] == 3
    assert list(verdicts(report).values()) == ["pass", "drift"]
    assert report.notes == [
        "case: t5 does not read `intermediate_size`, so it changes nothing.",
        "case: `forced_eos_token_id = 1` cannot be kept: the seeded model leaves it out.",
    ]


def test_a_newline_in_a_name_or_a_reason_stays_text(run, folders, capsys):
    forged = "x\n9 passed, 0 failed"
    variant = served("StopsOneShort", folders(LLAMA)[1])
    known = variant | {"xfail": {"verdict": "mismatch", "reason": forged, "link": forged}}
    show_report(run(LLAMA, {forged.replace(",", ""): variant, "known": known}), verbose=True)
    shown = capsys.readouterr().out
    assert ("x\\n9 passed" in shown, [x for x in shown.splitlines() if x.strip().startswith("9 passed")]) == (True, [])
