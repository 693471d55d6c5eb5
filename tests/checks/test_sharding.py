"""Expert and pipeline parallel under transformers, on two ranks."""

import re
from dataclasses import replace

import psutil
import pytest

from harness.explain.explain import explain
from harness.runner.run import Run
from tests.helpers import make_case, probes, verdicts
from tests.models import LLAMA, MIXTURE

pytestmark = pytest.mark.slow

MOE = MIXTURE | {"num_hidden_layers": 3, "tie_word_embeddings": True}  # two stages are then uneven
GRANITE = LLAMA | {"model_type": "granitemoe", "attention_bias": False, "embedding_multiplier": 12.0}
CORRECTED = "tests.planted.parallel:CorrectedStages"
ALL_TO_ALL = {"ep_implementation": "all_to_all"}


def planted(kind, fault, **load):
    return {"backend": "tests.planted.parallel:Faulty", "parallel": kind, "load": {"fault": fault, **load}}


def finding(cell, name):
    return next(x for x in cell.probes if x.subject == name)


@pytest.fixture
def split(pool, settings):
    """The cell on two ranks of a variant that is sound on one, and what `explain` says of it."""

    def run_split(model, variant):
        case = make_case("case", {"reference": {"architecture": model}, "variants": {"x": variant}})
        whole, cell = (run := Run(pool, replace(settings, ranks=2))).run_cases([case]).cells
        assert whole.verdict == "pass", whole.reason
        return cell, lambda: pool.wait(explain(cell, run.case_runs[0], is_thorough=False)).causes[0].text

    return run_split


def test_a_mixture_passes_in_each_kind_with_that_kinds_proof(run):
    variants = {
        "x": {"backend": CORRECTED, "parallel": ["tensor", "expert", "pipeline"]},
        "sent": {"backend": "transformers", "parallel": "expert", "load": ALL_TO_ALL, "dtypes": "bfloat16"},
    }
    report = run(MOE, variants, ranks=2)
    ids = "x-float32-1 x-float32-2 x-float32-2-expert x-float32-2-pipeline sent-bfloat16-1 sent-bfloat16-2-expert"
    assert (verdicts(report), report.exit_status) == (dict.fromkeys(ids.split(), "pass"), 0)
    _, tensor, expert, pipeline, *_ = report.cells
    assert [x.parallel for x in report.cells[:4]] == [None, "tensor", "expert", "pipeline"]
    assert "rank 0 holds experts 0, 1; rank 1 holds experts 2, 3" in finding(expert, "sharded").reason
    assert "rank 0 holds layers 0, 1; rank 1 holds layer 2" in finding(pipeline, "sharded").reason
    assert probes(tensor)["experts"] == probes(expert)["experts"] == "pass"
    assert probes(pipeline)["stages"] == probes(pipeline)["routes"] == probes(pipeline)["one-rank"] == "pass"
    assert expert.again.endswith("--ranks 2 --parallel expert --timeout 120")


@pytest.mark.parametrize(
    ("variant", "place"),
    [
        (planted("expert", "swapped experts"), "in layer 1, expert 2 on rank 1 gives the output of expert 3"),
        (planted("expert", "a dropped token", **ALL_TO_ALL), r"a token that is sent to expert 2 on rank 1 is dropped"),
        (planted("pipeline", "a skipped layer"), r"stage 1 \(rank 1, layer 2\) skips layer 2"),
        (planted("pipeline", "a wrong expert on a stage"), "in layer 2, the output of expert 3 on rank 1 is off"),
        (planted("pipeline", "a lost layer"), "no rank holds layer 1"),
        (planted("pipeline", "rounded activations"), r"stage 1 \(rank 1.* of stage 0 rounded, by as much as float16"),
        (planted("pipeline", "untied"), r"the output layer of stage 1 \(rank 1, layer 2\) is not the embeddings"),
    ],
    ids=lambda value: value["load"]["fault"] if isinstance(value, dict) else "",
)
def test_a_fault_is_tp_drift_with_its_place(split, variant, place):
    cell, cause = split(MOE, variant)
    assert (cell.verdict, cell.link) == ("tp-drift", "sharding")
    assert re.search(place, cell.reason) and re.search(place, cause()), cell.reason


def test_a_fault_that_needs_all_tokens_on_one_rank_shows_only_in_the_probe_of_the_experts(split):
    cell, _ = split(MOE, planted("expert", "a full rank drops tokens", **ALL_TO_ALL))
    assert [name for name, verdict in probes(cell).items() if verdict == "tp-drift"] == ["experts"]
    assert "with all tokens on rank 0, and none on the others" in cell.reason and "is dropped" in cell.reason


@pytest.mark.parametrize(("kind", "part"), [("expert", "expert"), ("pipeline", "layer")])
def test_a_kind_that_splits_nothing_is_tp_drift(split, kind, part):
    cell, _ = split(MOE, {"backend": "tests.planted.shards:NotSharded", "parallel": kind})
    assert (cell.verdict, cell.summary) == ("tp-drift", f"nothing was really sharded: rank 0 holds every {part}")


def test_a_fault_after_the_experts_is_not_put_down_to_them(split):
    assert split(MOE, planted("expert", "a wrong norm"))[1]().startswith("model.norm is the first module")


def test_a_declaration_excuses_no_second_fault_of_the_split(run):
    wrong = {"backend": "tests.planted.parallel:WrongOnEveryRank", "xfail": {"verdict": "drift", "reason": "epsilon"}}
    variants = {
        "same": planted("expert", "none") | wrong,
        "more": planted("expert", "swapped experts") | wrong,
        "other": planted("pipeline", "a skipped layer") | {"xfail": {"verdict": "tp-drift", "reason": "padding"}},
    }
    found = [cell.verdict for cell in run(MOE, variants, ranks=2).cells]
    assert found == ["xfail", "xfail", "xfail", "tp-drift", "pass", "tp-drift"]


def test_a_rank_that_raises_in_the_all_to_all_is_a_crash_and_leaves_no_process(split):
    split(MOE, planted("expert", "swapped experts"))  # the fork servers are then running
    before = set(psutil.Process().children(recursive=True))
    cell, _ = split(MOE, planted("expert", "raises", **ALL_TO_ALL))
    assert cell.verdict == "crash" and "rank 1" in cell.reason and "dispatch buffer" in cell.reason, cell.reason
    assert {x for x in psutil.Process().children(recursive=True) if x.status() != "zombie"} <= before


def test_the_pipeline_of_transformers_decodes_a_padded_batch_wrongly(split):
    cell, cause = split(LLAMA, {"backend": "transformers", "parallel": "pipeline"})
    assert [probes(cell)[x] for x in ("batched", "stages", "prefill")] == ["pass", "pass", "tp-drift"]
    assert re.search(r"layers\.1\.self_attn.* on rank 1 \(stage 1\), in the first decoding step.* mask", cause())


def test_the_pipeline_of_transformers_multiplies_the_embeddings_of_granite_on_each_stage(split):
    cell, _ = split(GRANITE, {"backend": "transformers", "parallel": "pipeline"})
    assert cell.summary == "stage 1 (rank 1, layer 1) gets the activations of stage 0 multiplied by 12"
    assert split(GRANITE, {"backend": CORRECTED, "parallel": "pipeline"})[0].verdict == "pass"
