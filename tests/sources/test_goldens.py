import shutil

import numpy as np
import pytest

from harness.case.case import load_case
from harness.case.options import CheckOptions
from harness.golden.golden import load_golden
from harness.runner.check import case_for_check
from harness.runner.run import Run
from harness.support.errors import HarnessError
from tests.conftest import ROOT
from tests.helpers import unexamined, write_case
from tests.models import GPT2, LLAMA, T5
from tests.planted.checkpoints import edit_json, edit_vocabulary, edited_checkpoint

CT2 = {"backend": "ctranslate2"}


@pytest.fixture
def project(tmp_path, folders, run):
    """A user's own model, conversion and case, with the golden recorded."""
    for source, name in zip(folders(LLAMA), ("model", "converted"), strict=True):
        shutil.copytree(source, tmp_path / "project" / name)
    tables = {"reference": {"model": "../model"}, "variants": {"x": CT2 | {"path": "../converted"}}}
    path = write_case(tmp_path / "project", "mine", **tables, inputs={"prompts": ["▁5 ▁6 ▁7"]})
    with pytest.raises(HarnessError, match="--frozen forbids recording one. Run: harness record"):
        run(load_case(path), frozen=True)
    assert run(load_case(path)).exit_status == 0
    return tmp_path / "project"


def test_what_makes_a_golden_stale(project, run, folders, tmp_path):
    recorded = (project / "goldens/mine.safetensors").read_bytes()

    def flip_a_weight(folder):
        weights = folder / "model/model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))

    changes = {
        "weights": flip_a_weight,
        "config": lambda x: edit_json(x / "model/config.json", lambda config: config.update(rope_theta=5.0)),
        "tokenizer": lambda x: edit_json(x / "model/tokenizer_config.json", lambda config: config.update(x=1)),
        "inputs": lambda x: (x / "cases/mine.toml").write_text(
            (x / "cases/mine.toml").read_text().replace("5", "8", 2)
        ),
    }
    for part, change in changes.items():
        change(copy := shutil.copytree(project, tmp_path / part))
        with pytest.raises(HarnessError, match=f"is stale: the {part} changed. To record it anew, run: harness record"):
            run(load_case(copy / "cases/mine.toml"))
        assert (copy / "goldens/mine.safetensors").read_bytes() == recorded

    moved = shutil.copytree(project, tmp_path / "another machine")
    edit_json(moved / "model/config.json", lambda config: config.update(transformers_version="9.9"))
    assert run(load_case(moved / "cases/mine.toml"), frozen=True).exit_status == 0


def test_only_record_overwrites_and_it_says_what_moved(project, run, call):
    golden = project / "goldens/mine.safetensors"
    edit_json(project / "model/config.json", lambda config: config.update(rms_norm_eps=1e-5))
    said = call("record", "mine", cwd=project).stdout
    assert "The config changed." in said
    assert "which is more than rounding" in said
    assert run(load_case(project / "cases/mine.toml")).cells[0].verdict == "drift"

    golden.write_bytes(golden.read_bytes()[:-9])
    with pytest.raises(HarnessError, match="is damaged.*harness record"):
        run(load_case(project / "cases/mine.toml"))


@pytest.mark.parametrize(
    "other", ['"nobody/model"', '"../gone"', '"../elsewhere/model"', '"model"', '"../model", revision = "v2"']
)
def test_a_golden_is_stale_once_the_case_names_another_absent_model(project, run, other):
    shutil.rmtree(project / "model")
    path = project / "cases/mine.toml"
    path.write_text(path.read_text().replace('"../model"', other))
    with pytest.raises(HarnessError, match="is stale: it was recorded from ../model"):
        run(load_case(path))


def test_check_takes_no_golden_for_a_reference_that_only_has_a_like_name(
    pool, settings, folders, tmp_path, monkeypatch
):
    shutil.copytree(folders(LLAMA)[0], tmp_path / "run1/final")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("▁5 ▁6 ▁7")

    def check(reference):
        asked = CheckOptions(reference=reference, converted=folders(LLAMA)[1], prompts=tmp_path / "p.txt")
        return Run(pool, settings).run_cases([case_for_check(asked, pool, settings)])

    assert check("run1/final").exit_status == 0
    for absent in ("run2/final", "final"):
        with pytest.raises(HarnessError, match="is not a file or folder here, and the hub does not give it"):
            check(absent)


@pytest.mark.slow
def test_a_shipped_golden_is_stale_for_another_revision(run, folders, tmp_path):
    shutil.copytree(ROOT / "goldens", tmp_path / "goldens", ignore=shutil.ignore_patterns("[!f]*", "fault*"))
    variants = {"x": CT2 | {"path": str(folders({"model": "google/flan-t5-small"})[1])}}
    reference = {"model": "google/flan-t5-small", "revision": "1" * 40}
    with pytest.raises(HarnessError, match="is stale: it was recorded from google/flan-t5-small at 0fc9"):
        run(load_case(write_case(tmp_path, "flan-t5-small", reference=reference, variants=variants)))


def test_a_golden_and_a_folder_are_enough(project, run):
    shutil.rmtree(project / "model")
    report = run(load_case(project / "cases/mine.toml"))
    assert report.exit_status == 0
    assert "its golden stands in for it" in report.notes[0]
    assert set(report.cells[0].versions) == {"ctranslate2", "numpy"}


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (T5, "kind encoder-decoder"),
        (LLAMA | {"hidden_size": 32}, "width is 32"),
        (LLAMA | {"vocab_size": 700}, "another vocabulary"),
    ],
)
def test_a_conversion_of_another_model_is_a_usage_error(run, folders, other, difference, tmp_path):
    def respell(tokens):
        tokens[:] = [token.replace("▁", "Ġ") for token in tokens]

    edit_vocabulary(folder := shutil.copytree(folders(other)[1], tmp_path / "other"), respell)
    with pytest.raises(HarnessError, match=f"is not a conversion of.*{difference}"):
        run(LLAMA, {"x": CT2 | {"path": str(folder)}})


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (CT2 | {"path": "/nowhere"}, "There is no folder /nowhere"),
        (CT2 | {"path": str(ROOT)}, "it has no model.bin"),
        (CT2 | {"load": {"threads": 2}}, "has no load option 'threads'"),
        (CT2 | {"load": {"compute_type": "int8"}}, "sets 'compute_type' itself"),
        (CT2 | {"decode": {"num_beams": 2}}, "has no decode option 'num_beams'"),
        (CT2 | {"decode": {"min_length": 30}}, "refuses the `decode` table, with max_new_tokens = 24"),
        (CT2 | {"decode": {"beam_size": "4"}}, "refuses the `decode` table"),
        (CT2 | {"convert": {"quantisation": "int8"}}, "has no option 'quantisation'"),
        (CT2 | {"convert": {"quantization": "int7"}}, "not a valid quantization"),
        ({"backend": "onnx"}, "There is no backend 'onnx'"),
        ({"backend": "nowhere:Backend"}, "does not import"),
        ({"backend": "json:JSONDecoder"}, "lacks describe, logits, generate"),
        ({"backend": "transformers", "decode": {"beam_size": 2}}, "no decode option 'beam_size'"),
        ({"backend": "transformers", "load": {"nonsense": 2}}, "refuses an option"),
    ],
)
def test_a_wrong_variant_is_one_message(run, variant, message):
    with pytest.raises(HarnessError, match=message):
        run(LLAMA, {"x": variant})


def test_a_cut_model_file_is_one_message(run, folders, tmp_path):
    weights = shutil.copytree(folders(LLAMA)[1], tmp_path / "cut") / "model.bin"
    weights.write_bytes(weights.read_bytes()[:-2000])
    with pytest.raises(HarnessError, match="is cut short or damaged"):
        run(LLAMA, {"x": CT2 | {"path": str(weights.parent)}})


def test_the_variants_options_reach_the_engine(run):
    variants = {
        "cut": CT2 | {"decode": {"max_input_length": 100}},
        "steered": CT2 | {"decode": {"beam_size": 4, "repetition_penalty": 2}},
    }
    cut, steered = run(T5, variants).cells
    assert [probe.subject for probe in cut.probes if probe.verdict != "pass"] == ["long", "long-forward"]
    assert (steered.verdict, "production" in [probe.subject for probe in steered.probes]) == ("pass", True)


def test_a_prompt_too_long_for_the_model_is_never_cut(run):
    with pytest.raises(HarnessError, match="Prompt 2 has 1,010 tokens and asks for 24 more, but the model takes 1,024"):
        run(GPT2, {"x": CT2}, inputs={"prompts": ["short", "word " * 1010]})


@pytest.mark.slow
def test_long_probes_cross_each_limit_or_name_it(run):
    model, inputs = LLAMA | {"model_type": "mistral", "sliding_window": 1100}, {"prompts": "a b", "max_new_tokens": 2}
    (capped,) = run(model, {"x": CT2}, inputs=inputs).cells
    assert capped.verdict == "inconclusive"
    assert unexamined(capped) == {"the sliding window of 1,100 tokens": "no probe reaches it"}
    assert capped.not_examined[0].advice == "Set `long_cap` to 1140."
    (raised,) = run(model, {"x": CT2}, inputs=inputs | {"long_cap": 1140}).cells
    assert (raised.failed, raised.not_examined) == (True, [])


@pytest.mark.slow
def test_falcons_alibi_is_not_held_to_transformers_rounding_of_it(run):
    # bfloat16 holds neither 12 heads' slopes nor positions past 256.
    model = {"model_type": "falcon", "vocab_size": 512, "hidden_size": 96, "num_attention_heads": 12, "alibi": True}
    variants = {"x": CT2, "y": {"backend": "transformers"}}
    report = run(model | {"num_hidden_layers": 2}, variants, inputs={"prompts": "word " * 300})
    assert (report.exit_status, report.cells[0].hides_below < 1e-3) == (0, True)
    assert "ALiBi was computed in float32" in report.cells[1].notes[0]


def test_overflow_is_named_and_never_widens_the_limit(run, folders, settings, tmp_path):
    def amplify(tensors):
        tensors["encoder.block.0.layer.1.DenseReluDense.wo.weight"] *= 3e4

    model = edited_checkpoint(folders(T5)[0], tmp_path / "loud", weights=amplify)
    variants = {"x": {"backend": "transformers", "dtypes": "float16"}}
    (cell,) = run({"model": str(model)}, variants, inputs={"prompts": "▁5 ▁6"}, goldens=tmp_path / "goldens").cells
    assert any("overflows float16" in note and note.endswith("Use bfloat16.") for note in cell.notes)
    noise = load_golden(next((tmp_path / "goldens").iterdir())).noise
    assert np.allclose(noise["float16"].by_sequence * 8, noise["bfloat16"].by_sequence)


def test_a_checkpoint_that_is_already_in_a_precision_is_judged_as_float32(run, folders, tmp_path):
    def halve(tensors):
        tensors.update({name: tensor.astype(np.float16) for name, tensor in tensors.items()})

    model = edited_checkpoint(folders(LLAMA)[0], tmp_path / "half", weights=halve, config={"torch_dtype": "float16"})
    (cell,) = run({"model": str(model)}, {"x": CT2}, inputs={"prompts": "▁5 ▁6"}).cells
    assert (cell.verdict, cell.stored, "rounded" in cell.probes[1].ratios) == ("pass", ["float16"], False)
    assert cell.hides_below < 1e-3


def test_a_generation_config_that_samples_raises_no_alarm(run, folders, tmp_path):
    model = edited_checkpoint(folders(LLAMA)[0], tmp_path / "chatty")
    (model / "generation_config.json").write_text(
        '{"do_sample": true, "temperature": 2.0, "repetition_penalty": 3.0, "num_beams": 2, "eos_token_id": [1, 40]}'
    )
    report = run(
        {"model": str(model)}, {"x": CT2, "y": {"backend": "transformers"}}, inputs={"prompts": ["▁5 ▁6", "▁9"]}
    )
    assert report.exit_status == 0
    assert "several EOS tokens" in report.cells[0].notes[0]
