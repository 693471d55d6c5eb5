"""The comparator's properties, on a really recorded golden whose logits are made up."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.backends.client import BackendClient
from harness.checks.audit import Audit
from harness.checks.decoding.check import Decoding
from harness.checks.logits import ShortInputs
from harness.checks.sharding.agreement import RanksAgree
from harness.checks.sharding.proof import Sharded
from harness.compare.expectation import expect_by_types
from harness.core.cell import Cell
from harness.core.check import Evidence, OneRank, judge
from harness.core.conclude.conclude import conclude
from harness.core.conclude.conclusion import Judged
from harness.core.finding import Verdict
from harness.core.inputs import Inputs
from harness.core.instance import TextGeneration
from harness.core.parallel import Layout
from harness.core.trace import Output, ProbeRun, Trace
from harness.golden.sketch import TOP_COLUMNS, Sketch, sketch, top_ids
from harness.protocol import Loaded

computed = st.sampled_from(["float32", "float16", "bfloat16", "int8_float32", "int8_bfloat16"])
seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def world(golden):
    """A golden with the real one's noise and tokens, and whole logits that give its sketches."""
    generator, logits, entries = np.random.default_rng(0), {}, []
    for entry in golden.entries:
        rows = generator.normal(0, 2, (len(entry.target), golden.facts.width))
        if entry.group == "text":
            rows[np.arange(len(rows)), entry.target] = rows.max(axis=1) + 3
        ids = top_ids(rows, golden.facts.width)
        logits[entry.name] = rows
        entries.append(replace(entry, ids=ids, sketch=sketch(rows, ids=ids, forced=entry.target, width=len(rows[0]))))
    return replace(golden, entries=entries), logits


def trace_of(golden, logits, dtype, outputs=None):
    text, limit = golden.group("text"), golden.facts.max_new_tokens
    sketches = {x.name: sketch(logits[x.name], ids=x.ids, forced=x.target, width=golden.facts.width) for x in text}
    tokens = {entry.name: entry.target for entry in text} | (outputs or {})
    greedy = ProbeRun(outputs=[Output(entry=name, tokens=row, limit=limit) for name, row in tokens.items()])
    return Trace(loaded=Loaded(computed=dtype), probes={"batched": ProbeRun(sketches=sketches), "greedy": greedy})


def judged(golden, traces, **more):
    effects = {name: golden.effect_of(name) for name in golden.noise}
    evidence = Evidence(
        golden=golden,
        expectation=expect_by_types(golden, traces[0].loaded, effects),
        inputs=Inputs(prompts=[], max_new_tokens=0, long_cap=0),
        offers=frozenset([BackendClient, TextGeneration]),
        traces=traces,
        ranks=[trace.loaded for trace in traces],
        parallel=Layout(len(traces)).parallel,
        **more,
    )
    findings = judge([Audit(), ShortInputs(), Decoding(), Sharded(), RanksAgree()], evidence).findings
    return conclude(Judged(cell=Cell("x", traces[0].loaded.computed, Layout(len(traces))), findings=findings))


def verdict(golden, logits, dtype, outputs=None):
    return judged(golden, [trace_of(golden, logits, dtype, outputs)]).verdict


@given(dtype=computed)
def test_equal_traces_pass(world, dtype):
    assert verdict(*world, dtype) is Verdict.PASS


@given(dtype=computed, seed=seeds, scale=st.floats(-8, 0), shift=st.floats(-1000, 1000))
def test_a_constant_on_a_positions_logits_changes_nothing(world, dtype, seed, scale, shift):
    golden, logits = world
    generator = np.random.default_rng(seed)
    moved = {name: rows + generator.normal(0, 10**scale, rows.shape) for name, rows in logits.items()}
    shifted = {name: rows + shift * generator.random((len(rows), 1)) for name, rows in moved.items()}
    before, after = (judged(golden, [trace_of(golden, each, dtype)]) for each in (moved, shifted))
    assert after.verdict is before.verdict
    assert after.probes[1].used == pytest.approx(before.probes[1].used, rel=1e-3, abs=5e-3)


@given(dtype=computed, seed=seeds, share=st.floats(0.001, 1))
def test_more_error_never_turns_a_failure_into_a_pass(world, dtype, seed, share):
    golden, logits = world
    generator = np.random.default_rng(seed)
    error = {k: generator.normal(size=x.shape) * (generator.random(x.shape) < share) for k, x in logits.items()}
    passes = [
        verdict(golden, {name: logits[name] + scale * error[name] for name in logits}, dtype) is Verdict.PASS
        for scale in np.logspace(-9, 3, 9)
    ]
    assert passes == sorted(passes, reverse=True)
    assert passes[0] and not passes[-1]


@given(dtype=computed, seed=seeds, value=st.sampled_from([np.nan, np.inf, -np.inf]))
def test_one_non_finite_logit_never_passes(world, dtype, seed, value):
    golden, logits = world
    generator = np.random.default_rng(seed)
    name = generator.choice([entry.name for entry in golden.group("text")])
    rows = logits[name].copy()
    rows.flat[generator.integers(rows.size)] = value
    assert verdict(golden, logits | {name: rows}, dtype) is Verdict.DEGENERATE


@given(dtype=computed, data=st.data())
def test_output_cut_short_without_an_end_token_never_passes(world, dtype, data):
    golden, logits = world
    entry = data.draw(st.sampled_from(golden.group("text")))
    kept = data.draw(st.integers(0, len(entry.target) - 1))
    assert verdict(golden, logits, dtype, {entry.name: entry.target[:kept]}) is Verdict.MISMATCH


@pytest.mark.parametrize("second", ["a word", "the EOS token"])
@pytest.mark.parametrize(("gap", "expected"), [(1e-7, Verdict.PASS), (1e-2, Verdict.MISMATCH)])
def test_greedy_output_may_part_only_at_a_tie(world, second, gap, expected):
    golden, logits = world
    entry, end = max(golden.group("text"), key=lambda entry: len(entry.target)), golden.facts.end_ids[0]
    rival = end if second == "the EOS token" else 99
    rows = logits[entry.name].copy()
    rows[2, rival] = rows[2].max() - gap
    ids = top_ids(rows, golden.facts.width)
    tied = replace(entry, ids=ids, sketch=sketch(rows, ids=ids, forced=entry.target, width=golden.facts.width))
    golden = replace(golden, entries=[tied if x is entry else x for x in golden.entries])
    tokens = [*entry.target[:2], *([end] if rival == end else [rival] * 22)]
    assert verdict(golden, logits | {entry.name: rows}, "float32", {entry.name: tokens}) is expected


def test_a_winner_among_the_padding_rows_is_a_mismatch(world):
    golden, logits = world
    padded = {name: np.pad(rows, ((0, 0), (0, 8)), constant_values=-5) for name, rows in logits.items()}
    assert verdict(golden, padded, "float32") is Verdict.PASS
    padded["prompt 1"][0, -1] = 50
    assert verdict(golden, padded, "float32") is Verdict.MISMATCH


def test_a_cell_with_no_logits_is_inconclusive(world):
    trace = trace_of(*world, "float32")
    trace.probes["batched"] = ProbeRun(skipped="not here")
    assert judged(world[0], [trace]).verdict is Verdict.INCONCLUSIVE


def test_a_precision_with_no_measured_noise_is_inconclusive(world):
    judgement = judged(world[0], [trace_of(*world, "int16")])
    assert (judgement.verdict, "the golden has no noise for int16" in str(judgement.reason)) == ("inconclusive", True)


def test_a_sharded_cell_is_held_to_its_one_rank_cell_too(world):
    golden, logits = world
    exact = trace_of(golden, logits, "bfloat16")

    def moved(step):
        sketches = {}
        for name, taken in exact.probes["batched"].sketches.items():
            sketches[name] = Sketch(taken.values.copy(), taken.top)
            sketches[name].values[:, TOP_COLUMNS] += step
        loaded = replace(exact.loaded, rank_bytes=1, whole_bytes=2, split_layers=["layers.0.q"])
        return Trace(loaded=loaded, probes={"batched": ProbeRun(sketches=sketches)})

    step = 0.9 / judged(golden, [moved(1.0)]).probes[1].used
    assert judged(golden, [moved(step)] * 2, one_rank=OneRank(moved(step), True)).verdict is Verdict.PASS
    opposed = judged(golden, [moved(step)] * 2, one_rank=OneRank(moved(-step), True))
    assert opposed.verdict is Verdict.TP_DRIFT
    assert "against the run on one rank" in str(opposed.reason)
