import re
from dataclasses import replace

import pytest

from harness.case.case import find_case
from harness.case.options import Settings
from harness.cluster.host import Gpu
from harness.cluster.pool import Pool
from harness.core.cell import Cell
from harness.core.parallel import Layout
from harness.runner.plan import plan_cell
from harness.runner.run import Run
from harness.runner.selection import cells_of
from harness.sources.reference import Reference
from harness.sources.targets import target_of
from harness.support import disk
from harness.support.errors import HarnessError
from tests.clusters import GIB, cluster, one_card_a_task
from tests.helpers import make_case, verdicts
from tests.models import BART, GPT2, LLAMA, T5

SHARDED = {"backend": "transformers", "tensor_parallel": True}
SHORT = {"prompts": "Once upon a time", "max_new_tokens": 4}


@pytest.mark.slow
def test_gpt_oss_on_16_ranks_offline(command):
    done = command("plan", "gpt-oss-120b", "--ranks", 16, "--device", "cuda")
    attention, _, experts, stages = done.stdout.split("\n\n")[1:5]
    assert done.returncode == 0
    assert "Tensor parallel cannot work: 8 key/value heads do not divide over 16 ranks" in attention
    assert "Degrees that work: 1, 2, 4, 8. The gathering plan" in attention
    # An expert's rank has a 16th of 114.7 billion weights and all of the other 2.1. A stage has 3 layers of 36.
    assert "--parallel expert can work. It takes on a GPU: 35.2 GiB in float32, 17.9 GiB in bfloat16" in attention
    assert "--parallel pipeline can work. It takes on a GPU: 38.7 GiB in float32, 19.6 GiB in bfloat16" in attention
    assert re.search(r"bfloat16 +16 +expert .* 17.9 GiB", experts) and re.search(r"16 +pipeline .* 19.6 GiB", stages)


@pytest.mark.slow
def test_a_bart_like_model_is_planned_by_its_heads(run):
    report = run(BART, {"x": {"backend": "ctranslate2", "tensor_parallel": True}}, ranks=2)
    assert list(verdicts(report).values()) == ["pass", "pass"]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (LLAMA | {"num_key_value_heads": 1}, "1 key/value head does not divide over 2 ranks"),
        (LLAMA | {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 3}, "3 heads do not divide"),
        (T5 | {"num_heads": 3}, "3 heads do not divide"),
        (GPT2, "has no plan to shard gpt2"),
        (LLAMA | {"intermediate_size": 129, "vocab_size": 513}, ""),
        (T5 | {"d_ff": 129}, ""),
    ],
)
@pytest.mark.slow
def test_the_planner_agrees_with_real_runs(run, model, reason):
    # By its class, the same backend is one that the planner cannot judge, and so it is run.
    unplanned = SHARDED | {"backend": "harness.engines.transformers.backend:Transformers"}
    variants = {"planned": SHARDED, "real": unplanned} if reason else {"planned": SHARDED}
    report = run(model, variants, inputs=SHORT, ranks=2, strict=True)
    planned = report.cells[1]
    if reason:
        assert (planned.verdict, planned.is_impossible, reason in planned.reason) == ("skip", True, True)
        assert report.cells[3].verdict in ("crash", "tp-drift")
        assert report.incomplete == []
    else:
        assert (planned.verdict, report.exit_status) == ("pass", 0)


@pytest.mark.thorough
def test_gpt_osss_miniature_passes_on_4_ranks_in_each_kind(settings, monkeypatch):
    monkeypatch.setattr(
        "harness.runner.run.cells_of", lambda *call: [cell for cell in cells_of(*call) if cell.ranks == 4]
    )
    settings = replace(settings, ranks=4, miniature=True, frozen=True, dtypes=("float32",))
    case = find_case("gpt-oss-120b")
    stages = case.variants["stages"].model_copy(
        update={"backend": "tests.planted.parallel:CorrectedStages", "xfail": []}
    )
    with Pool(4) as pool:
        report = Run(pool, settings).run_cases([replace(case, variants=case.variants | {"stages": stages})])
    assert verdicts(report) == {"attention-float32-4": "pass", "gathering-float32-4": "pass"} | {
        "experts-float32-4-expert": "pass",
        "stages-float32-4-pipeline": "pass",
    }
    # The experts are most of the weights, and the first stage has two layers of five.
    shares = [max(rank.weight_bytes for rank in cell.by_rank) / cell.whole_bytes for cell in report.cells]
    assert max(shares[:3]) < 0.3 < shares[3] < 0.42


def test_gpt_oss_is_planned_with_its_experts_split_and_its_checkpoint_packed(pool):
    case = find_case("gpt-oss-120b")
    shape = pool.wait(Reference(case, pool, Settings(), miniature=False).shape())
    planned = plan_cell(
        Cell("attention", "bfloat16", Layout(8)), target_of(case.variants["attention"]), shape, cluster((8, 8)), "cuda"
    )
    assert (planned.skip, 27 * GIB < planned.needs.device < 32 * GIB) == ("", True)
    assert 60 * GIB < shape.checkpoint_bytes < 62 * GIB


def test_a_download_is_measured_against_the_hubs_disk(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "/dev/shm/hub")
    monkeypatch.setattr(disk, "free_disk", lambda folder: GIB if folder.name == "hub" else 100 * GIB)
    assert disk.disk_shortfall(download=GIB, cached=50 * GIB) == ""
    assert "2.0 GiB of disk at /dev/shm/hub" in disk.disk_shortfall(download=2 * GIB)


@pytest.mark.slow
def test_the_gather_of_ranks_that_share_a_gpu_is_exact(run):
    backend = "tests.planted.shards:GathersThroughHost"
    plan = find_case("gpt-oss-120b").variants["gathering"].tp_plan
    report = run(LLAMA, {"x": {"backend": backend, "tensor_parallel": True, "tp_plan": plan}}, ranks=2)
    assert verdicts(report) == {"x-float32-1": "pass", "x-float32-2": "pass"}
    assert all("gathered through the host" in rank.log for rank in report.cells[1].by_rank)


@pytest.mark.slow
def test_a_plan_that_splits_only_the_output_layer_is_not_sharding(run):
    model = {key: LLAMA[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")}
    model |= {"model_type": "gpt_oss", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    # Three experts do not divide, which leaves the default plan with the embedding alone.
    variants = {"planned": SHARDED, "real": SHARDED | {"backend": "harness.engines.transformers.backend:Transformers"}}
    _, planned, _, real = run(
        model | {"num_local_experts": 3, "num_experts_per_tok": 2}, variants, inputs=SHORT, ranks=2
    ).cells
    assert (planned.verdict, planned.reason) == ("skip", "3 experts do not divide over 2 ranks")
    assert (real.verdict, "no layer of any block" in real.reason) == ("tp-drift", True)


@pytest.mark.slow
def test_a_model_that_cannot_run_here_falls_back_to_its_miniature(run, pool, monkeypatch):
    case, options = find_case("flan-t5-xxl"), {"variants": ("ct2",), "dtypes": ("float32",), "frozen": True}
    for memory, cause in ((24 * GIB, "GiB of host memory, and 24.0 GiB are free"), (512 * GIB, "hub does not give")):
        monkeypatch.setattr(pool.cluster.hosts[0], "memory", memory)
        report = Run(pool, Settings(ranks=1, report_dir=pool.folder / "report", **options)).run_cases([case])
        assert (report.exit_status, [(x.verdict, x.miniature) for x in report.cells]) == (3, [("pass", True)])
        assert cause in report.notes[0]
    assert (
        Run(pool, Settings(miniature=True, report_dir=pool.folder / "report", **options)).run_cases([case]).exit_status
        == 0
    )


def test_what_flan_t5_xxl_needs_of_gpus(pool):
    case = find_case("flan-t5-xxl")
    shape = pool.wait(Reference(case, pool, Settings(), miniature=False).shape())

    def planned(ranks, hosts, **options):
        return plan_cell(
            Cell("ct2", "float32", Layout(ranks)), target_of(case.variants["ct2"]), shape, hosts, "cuda", **options
        )

    def skip(ranks, hosts):
        return planned(ranks, hosts, may_rehearse=False).skip

    small = cluster((2, 2))
    small.hosts[0].gpus = [Gpu(str(index), "card", 24 * GIB) for index in range(2)]
    assert skip(2, cluster((2, 2))) == skip(2, small) == ""
    assert (skip(1, small), planned(1, small).cell.layers, planned(2, small).cell.layers) == ("", 2, 0)
    small.hosts[0].gpus = [Gpu("0", "card", 2 * GIB)]
    assert "on a GPU, and 2.0 GiB are free" in skip(1, small)
    assert "needs 2 GPUs, and there are 1" in skip(2, cluster((2, 1)))
    assert skip(3, cluster((3, 3))) == "64 heads do not divide over 3 ranks"
    assert [planned(2, cluster((2, gpus))).rehearsed for gpus in (1, 2)] == [True, False]
    assert "--gpus-per-node" in skip(2, one_card_a_task())


def test_cuda_never_falls_back(run, pool, monkeypatch):
    ct2 = {"x": {"backend": "ctranslate2"}}
    with pytest.raises(HarnessError, match="finds no GPU"):
        run(LLAMA, ct2, device="cuda")
    # A GPU that the libraries cannot use.
    monkeypatch.setattr(pool.cluster.hosts[0], "gpus", [Gpu("GPU-none", "card", 80 * GIB)])
    with pytest.raises(HarnessError, match="--device cuda cannot be served"):
        run(LLAMA, ct2, device="cuda")
    (cell,) = run(LLAMA, ct2).cells
    assert (cell.verdict, cell.device) == ("pass", "cpu")


@pytest.mark.slow
def test_gpus_that_were_there_and_not_used_leave_the_run_incomplete(run, pool, monkeypatch):
    monkeypatch.setattr(pool.cluster.hosts[0], "gpus", [Gpu(f"GPU-none{x}", "card", 80 * GIB) for x in range(2)])
    report = run(LLAMA | {"attention_bias": False}, {"x": {"backend": "ctranslate2", "tensor_parallel": True}}, ranks=2)
    assert (list(verdicts(report).values()), report.exit_status) == (["pass", "pass"], 3)
    assert report.cells[1].rehearsed
    assert any("ran on the CPU: CTranslate2 finds no GPU" in note for note in report.cells[1].notes)
    assert "though there are 2 GPUs" in report.incomplete[0]


def test_dtypes_pick_among_the_variants_own():
    variants = {"a": {"backend": "ctranslate2", "dtypes": ["float32", "int8"]}, "b": SHARDED}
    case = make_case("x", {"reference": {"architecture": T5}, "variants": variants})
    assert [x.id for x in cells_of(case, Settings(dtypes=("int8",)), 2)] == ["a-int8-1"]
    assert [x.id for x in cells_of(case, Settings(dtypes=("fp16",)), 2)] == [
        "a-float16-1",
        "b-float16-1",
        "b-float16-2",
    ]


def test_strict_makes_a_skip_incomplete(run):
    variants = {"x": {"backend": "transformers", "dtypes": ["float32", "int8"]}}
    assert [run(LLAMA, variants, strict=strict).exit_status for strict in (False, True)] == [0, 3]


def test_plan_knows_the_degrees_that_sglang_refuses_and_a_run_without_it_skips(call):
    shown = call("plan", "gpt-oss-120b", "--variants", "sglang", "--ranks", "16", "--device", "cuda").stdout
    assert "Degrees that work: 1, 2, 4, 8, 16. SGLang refuses the others on GPUs." in shown
    done = call("run", "gpt-oss-120b", "--miniature", "--variants", "sglang", "--frozen")
    assert (done.returncode, "SGLang is not installed" in done.stdout) == (3, True)
