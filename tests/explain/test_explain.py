import runpy
import shutil
import subprocess
import sys

import pytest

from harness.case.case import find_case
from tests.helpers import case_of, make_case
from tests.models import LLAMA, T5
from tests.planted.checkpoints import edited_checkpoint, plant_nan

CT2 = {"backend": "ctranslate2"}


def reproduce(explanation):
    done = subprocess.run([sys.executable, explanation.reproducer], capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout.partition(":")[0]


@pytest.mark.parametrize(
    ("case", "cause", "tokens"),
    [
        (
            "fault-llama-activation",
            'ignores `hidden_act`: the config says "gelu", and it computes as if it were "silu"',
            8,
        ),
        (
            "fault-t5-epsilon",
            "ignores `layer_norm_epsilon`: the config says 1e-05, and it computes as if it were 1e-06",
            8,
        ),
        ("fault-mistral-window", "starts at a length of 10 tokens, just past the sliding window of 8", 20),
    ],
)
@pytest.mark.slow
def test_a_known_fault_gets_its_cause_and_a_reproducer(explained, case, cause, tokens):
    explanation = explained(find_case(case))
    (found,) = [cause for cause in explanation.causes if not cause.plot]
    assert cause in found.text
    assert found.after < 1e-4 < found.before
    assert "harness" not in explanation.reproducer.read_text()
    (row,) = runpy.run_path(str(explanation.reproducer))["ROWS"]
    assert len(row["prompt"]) + len(row["target"]) <= tokens
    assert reproduce(explanation) == (1, "FAULT")


def test_an_option_is_found_from_the_config_not_from_a_list(explained):
    model = {"model_type": "gpt2", "vocab_size": 512, "n_embd": 64, "n_layer": 2, "n_head": 4}
    cause, place = explained(case_of(model | {"scale_attn_by_inverse_layer_idx": True})).causes
    assert "the attention of layer 1" in place.text
    assert "ignores `scale_attn_by_inverse_layer_idx`: the config says true" in cause.text


@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        (
            "logits scaled",
            [
                "lm_head.weight is scaled by 0.125",
                "multiplied by 0.125, which is 1/√64",
                "the head",
                "1 tensor (decoder/projection/weight)",
            ],
        ),
        (
            "eight output rows shifted",
            ["8 wrong rows, from number 400", "the head", "among ids 400 to 407", "differs from a fresh conversion"],
        ),
        (
            "late positions wrong",
            ["wrong rows, from number 128", "the embedding", "a fresh conversion", "starts at a length of 129 tokens"],
        ),
        ("the wrong end token", ["eos_token is '<s>', not '</s>'"]),
        ("padding attended to", ["attends to a batch's padding", "only in a batch of mixed lengths"]),
        ("spoilt by a long request", ["only after another, long request"]),
    ],
)
def test_a_planted_fault_gets_its_causes_and_no_other(explained, fault, causes):
    found = [cause.text for cause in explained(fault).causes]
    assert len(found) == len(causes), found
    assert all(cause in text for cause, text in zip(causes, found, strict=True)), found


@pytest.mark.parametrize(
    "fault", ["spoilt by a long request", "Whisper's positions shifted", "the pooler's bias dropped"]
)
@pytest.mark.slow
def test_reproducers_of_state_speech_and_encoders(explained, fault):
    assert reproduce(explained(fault)) == (1, "FAULT")


def test_a_nan_weight_comes_first_and_its_reproducer_passes_once_it_is_fixed(explained, folders, tmp_path):
    # The name would run as code if it entered the script as text.
    folder = shutil.copytree(folders(T5)[1], tmp_path / '"\'\'\'"""\nraise SystemExit(7) # {{ x }} \\')
    plant_nan(folder)
    explanation = explained(case_of(T5, path=str(folder)))
    assert explanation.causes[0].text == "Weights are not finite: 1 in encoder/layer_0/ffn/linear_0/weight."
    script = runpy.run_path(str(explanation.reproducer))
    for status in (1, 0):
        with pytest.raises(SystemExit, match=f"^{status}$"):
            script["main"]()
        shutil.copytree(folders(T5)[1], folder, dirs_exist_ok=True)


@pytest.mark.slow
def test_the_first_heads_bias_is_found_by_module_and_rank(explained):
    explanation = explained("the first heads' position bias")
    (cause,) = explanation.causes
    assert cause.text.startswith("encoder.block.0.layer.0.SelfAttention.relative_attention_bias is the first module")
    assert "on rank 1." in cause.text
    assert reproduce(explanation) == (1, "FAULT")


@pytest.mark.slow
def test_the_reproducer_of_a_plan_needs_only_transformers(explained):
    explanation = explained(find_case("fault-llama-unit-plan"))
    assert "harness" not in explanation.reproducer.read_text()
    assert reproduce(explanation) == (1, "FAULT")


def test_the_first_module_that_overflows(explained, folders, tmp_path):
    def amplify(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 3e4

    model = edited_checkpoint(folders(LLAMA)[0], tmp_path / "loud", weights=amplify)
    variants = {"x": {"backend": "transformers", "dtypes": "float16"}}
    case = make_case("x", {"reference": {"model": str(model)}, "inputs": {"prompts": "▁5 ▁6"}, "variants": variants})
    (cause,) = explained(case).causes
    assert cause.text.startswith("model.layers.1.mlp.up_proj is the first module to overflow")


@pytest.mark.parametrize("variant", [{"dtypes": "int8"}, {"backend": "transformers", "tensor_parallel": True}])
def test_no_cause_is_invented_for_a_sound_cell(explained, variant):
    explanation = explained(case_of(LLAMA, **variant), even_if_sound=True)
    assert (explanation.cell.verdict, explanation.causes, explanation.reproducer) == ("pass", [], None)


def test_where_nothing_fits_it_lists_what_it_ruled_out(explained):
    explanation = explained("threads share a buffer")
    assert all(cause.is_a_clue for cause in explanation.causes)
    assert {"an ignored option", "logits off by one factor"} < {*explanation.ruled_out}
