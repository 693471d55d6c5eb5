"""Routes: a flip at a tie is no drift, and any other route is, whether or not the engine's routers can be watched."""

from dataclasses import replace

import numpy as np
import pytest

from harness.golden.golden import load_golden, save_golden
from harness.golden.routes import ROUTES, keys_of
from tests.helpers import artifact_of, probes
from tests.models import LLAMA, MIXTURE
from tests.planted.checkpoints import edited_checkpoint

GLM = LLAMA | {"model_type": "glm4_moe", "attention_bias": False, "head_dim": 16, "first_k_dense_replace": 0}
GLM |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "n_group": 2, "topk_group": 1}
PROMPTS = {"prompts": [f"▁{n} ▁{2 * n} ▁{3 * n}" for n in range(10, 16)], "max_new_tokens": 12}
WATCHED, HIDDEN = "tests.planted.mixtures:Mixture", "tests.planted.mixtures:WithHiddenRoutes"


def planted(backend, *faults, **more):
    return {fault: {"backend": backend, "load": {"fault": fault}, **more} for fault in faults}


def reason_of(cell, probe):
    return next(each.reason for each in cell.probes if each.subject == probe)


def test_a_tokens_key_is_frozen_and_does_not_depend_on_padding():
    alone = keys_of([7, 7, 9])
    assert alone.tolist() == [13832829156135161223, 5533069737328040592, 3120439880607202315]
    assert keys_of([[0, 7, 7, 9], [7, 7, 9, 0]], [[0, 1, 1, 1], [1, 1, 1, 0]]).tolist() == [[0, *alone], [*alone, 0]]
    assert keys_of([7, 9, 7])[-1] != alone[-1]


@pytest.mark.parametrize("backend", [WATCHED, HIDDEN])
@pytest.mark.slow
def test_each_fault_of_routing_fails_and_a_sound_mixture_passes(run, backend):
    faults = ("an expert too few", "no normalisation", "scale", "no shared expert", "no bias")
    variants = planted(backend, "none", dtypes=["float32", "bfloat16", "float16"]) | planted(backend, *faults)
    cells = run(GLM, variants, inputs=PROMPTS).cells
    assert [cell.verdict for cell in cells] == ["pass"] * 3 + ["drift"] * len(faults), [x.reason for x in cells]
    assert cells[0].hides_below < 1e-3
    if backend == WATCHED:
        assert "each at a tie" in reason_of(cells[1], "routes")
        assert "gives each token 2 of the experts, and the reference gives it 3" in reason_of(cells[3], "routes")
        # On the reference's routes its numbers are right, so only its own choices show this one.
        assert [name for name, verdict in probes(cells[-1]).items() if verdict == "drift"] == ["routes"]


def test_a_rounded_cell_shows_a_wrong_bias_and_reports_the_cost_of_its_own_routes(run):
    sound, wrong = run(GLM, planted(WATCHED, "none", "no bias", dtypes=["bfloat16"]), inputs=PROMPTS).cells
    (hidden,) = run(GLM, planted(HIDDEN, "none", dtypes=["bfloat16"]), inputs=PROMPTS).cells
    assert (probes(sound)["own-routes"], probes(wrong)["routes"]) == ("pass", "drift")
    assert (sound.kl, sound.outputs) == (hidden.kl, hidden.outputs)


def test_a_tie_that_turns_in_float32_passes_and_one_that_was_no_tie_does_not(run, pool, settings, tmp_path):
    def tie(tensors):
        gate = tensors["model.layers.0.mlp.gate.weight"]
        gate[1] = gate[0]

    seeded, _ = pool.wait(artifact_of({"architecture": MIXTURE}, {"backend": "transformers"}, pool, settings))
    tied = {"model": str(edited_checkpoint(seeded, tmp_path / "tied", weights=tie))}
    variants = {
        name: planted(x, "turns ties")["turns ties"] for name, x in {"watched": WATCHED, "hidden": HIDDEN}.items()
    }
    watched, hidden = run(tied, variants, inputs=PROMPTS, goldens=tmp_path / "goldens").cells
    assert (watched.verdict, "each at a tie" in reason_of(watched, "routes")) == ("pass", True), watched.reason
    assert (hidden.verdict, any("From a tie between experts on" in x for x in hidden.notes)) == ("pass", True)

    golden = load_golden(file := next((tmp_path / "goldens").iterdir()))
    save_golden(golden.with_part(ROUTES, replace(golden.routes, margins=np.ones_like(golden.routes.margins))), file)
    watched, hidden = run(tied, variants, inputs=PROMPTS, goldens=tmp_path / "goldens").cells
    assert (probes(watched)["routes"], probes(watched)["batched"], hidden.verdict) == ("drift", "pass", "drift")


@pytest.mark.slow
def test_ranks_take_the_same_routes(run):
    variants = planted(WATCHED, "none", "one rank", tensor_parallel=True)
    variants["none"]["dtypes"] = ["float32", "bfloat16"]
    cells = run(GLM, variants, inputs=PROMPTS, ranks=2).cells
    assert [cell.verdict for cell in cells] == ["pass"] * 5 + ["tp-drift"], [cell.reason for cell in cells]
    assert probes(cells[-1])["routes"] == "tp-drift"


def test_a_golden_from_before_routes_gets_them_or_says_that_it_lacks_them(run, tmp_path):
    case = (MIXTURE, {"x": {"backend": "transformers"}})
    run(*case, inputs=PROMPTS, goldens=tmp_path / "goldens")
    golden = load_golden(file := next((tmp_path / "goldens").iterdir()))
    save_golden(replace(golden, parts={name: x for name, x in golden.parts.items() if name != ROUTES.name}), file)
    (cell,) = run(*case, inputs=PROMPTS, goldens=tmp_path / "goldens").cells
    assert (cell.verdict, probes(cell)["routes"]) == ("pass", "pass")
    (cell,) = run(*case, inputs=PROMPTS, goldens=tmp_path / "goldens", frozen=True).cells
    assert (cell.verdict, "routes" in probes(cell), "Record it again." in str(cell.notes)) == ("pass", False, True)


@pytest.mark.slow
def test_a_state_is_probed_in_chunks_and_after_another_request(run):
    model = {"model_type": "mamba2", "vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_heads": 2}
    model |= {"state_size": 8, "n_groups": 1, "chunk_size": 16}
    variants = {
        name: {"backend": f"tests.planted.mixtures:{name}"}
        for name in ("Mixture", "ForgetsBetweenChunks", "KeepsItsState")
    }
    cells = run(model, variants, inputs=PROMPTS).cells
    failed = [[name for name, verdict in probes(cell).items() if verdict == "drift"] for cell in cells]
    assert (failed[:2], "repeated" in failed[2], "random" in failed[2]) == (
        [[], ["chunked", "long-chunked"]],
        True,
        False,
    )
