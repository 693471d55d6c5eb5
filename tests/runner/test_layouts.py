"""Which kinds of parallelism a run has, and what it says where one cannot run."""

import pytest

from harness.case.options import Settings
from harness.core.parallel import Layout, Parallel
from harness.reference.miniature import shrink, with_every_part
from harness.runner.selection import cells_of
from harness.support.errors import HarnessError
from tests.helpers import make_case, verdicts
from tests.models import LLAMA

SHORT = {"prompts": "Once upon a time", "max_new_tokens": 4}


def case(**variants):
    variants = {name: {"backend": "transformers"} | own for name, own in variants.items()}
    return make_case("case", {"reference": {"architecture": LLAMA}, "variants": variants})


def ids(case, ranks, *parallel):
    return " ".join(cell.id.replace("-float32", "") for cell in cells_of(case, Settings(parallel=parallel), ranks))


def test_each_kind_runs_on_every_degree_beside_one_cell_on_one_rank():
    both = case(a={"parallel": ["pipeline", "expert"], "tensor_parallel": True}, b={})
    assert ids(both, 3) == "a-1 a-2 a-3 a-2-expert a-3-expert a-2-pipeline a-3-pipeline b-1"
    assert ids(case(a={"tensor_parallel": True}), 2) == ids(case(a={"parallel": "tensor"}), 2) == "a-1 a-2"


def test_the_option_picks_among_the_kinds_and_tries_one_that_no_variant_lists():
    three = case(a={"parallel": ["tensor", "expert"]}, b={}, c={"backend": "ctranslate2", "tensor_parallel": True})
    assert ids(three, 2, "expert") == "a-1 a-2-expert b-1 c-1"
    assert ids(three, 2, "pipeline") == "a-1 a-2-pipeline b-1 b-2-pipeline c-1"


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: case(a={"parallel": "experts"}), "'experts' is not a kind of parallelism.*expert"),
        (lambda: case(a={"backend": "ctranslate2", "parallel": "pipeline"}), "no pipeline parallel.*transformers"),
        (lambda: case(a={"parallel": "expert", "tp_plan": {}}), "`tp_plan` needs"),
        (lambda: case(a={"backend": "vllm", "load": {"enable-expert-parallel": True}}), "from `parallel`"),
        (lambda: Settings(parallel=("data",)), "--parallel: 'data'"),
        (lambda: ids(case(a={}), 1, "expert"), "Add --ranks 2"),
    ],
)
def test_a_kind_that_cannot_be_meant_is_an_error(wrong, message):
    with pytest.raises(HarnessError, match=message):
        wrong()


def test_a_fault_that_is_declared_for_one_kind_excuses_no_other():
    known = {"verdict": "tp-drift", "reason": "planted", "parallel": "pipeline"}
    (fault,) = case(a={"parallel": ["tensor", "pipeline"], "xfail": known}).variants["a"].xfail
    holds = [fault.declaration(layout=Layout(2, x), device="cpu", versions={}).holds_here for x in Parallel]
    assert holds == [False, False, True]


def test_a_deep_miniature_has_each_kind_of_layer_on_two_uneven_stages():
    config = LLAMA | {"num_hidden_layers": 36, "layer_types": ["sliding", "full"] * 18}
    layers = [shrink(config, config, is_deep=x)["layer_types"] for x in (False, True)]
    assert layers == [["sliding", "full"], ["sliding", "full", "sliding", "full", "sliding"]]


def test_a_miniature_keeps_a_layer_of_experts_and_leaves_other_configs_as_they_are():
    small = with_every_part({"first_k_dense_replace": 3, "qk_rope_head_dim": 64, "q_lora_rank": None})
    assert small == {"first_k_dense_replace": 1, "qk_rope_head_dim": 8, "q_lora_rank": None}
    assert with_every_part(LLAMA) == LLAMA


@pytest.mark.slow
def test_a_kind_that_is_named_and_never_runs_is_no_pass(run, settings):
    variant = {"backend": "transformers", "parallel": ["tensor", "expert"]}
    report = run(LLAMA, {"x": variant}, inputs=SHORT, ranks=2)
    assert (list(verdicts(report).values()), report.exit_status) == (["pass", "pass", "skip"], 3)
    assert "did not run in expert parallel: the model has no experts" in report.incomplete[0]
    assert run(LLAMA, {"x": variant | {"accept": "not-run"}}, inputs=SHORT, ranks=2).exit_status == 0


def test_a_run_on_one_rank_names_the_kinds_that_it_left_out(run):
    report = run(LLAMA, {"x": {"backend": "transformers", "parallel": ["tensor", "pipeline"]}}, inputs=SHORT, ranks=1)
    left_out = report.cells[0].out_of_scope["the run had one rank; give --ranks 2"]
    assert (report.exit_status, left_out) == (0, ["tensor parallel", "pipeline parallel"])
