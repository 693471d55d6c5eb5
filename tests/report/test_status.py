"""The exit rule, on any mix of cells."""

from hypothesis import given
from hypothesis import strategies as st

from harness.core.finding import Finding, Probe, SkipCause, Verdict
from harness.report.model import CellResult, Unexamined
from harness.report.status import exit_status

causes = st.sampled_from(list(SkipCause))


def skipped_probe(cause, *, required):
    return Finding("x", Verdict.SKIP, skip_cause=cause, probe=Probe("x", required=required))


@st.composite
def cell(draw, verdicts=tuple(Verdict), **fixed):
    verdict = draw(st.sampled_from(verdicts))
    skips = draw(st.lists(st.tuples(causes, st.booleans()), max_size=2))
    values = {
        "case": draw(st.sampled_from("ab")),
        "ranks": draw(st.integers(1, 2)),
        "is_reference": draw(st.booleans()),
        "strict": draw(st.booleans()),
        "converted": verdict is not Verdict.SKIP or draw(st.booleans()),
        "failed": verdict.is_fault,
        "skip_cause": draw(causes) if verdict is Verdict.SKIP else None,
        "probes": [skipped_probe(x, required=y) for x, y in skips],
    }
    plain = {"variant": "x", "dtype": "float32", "device": "cpu", "miniature": False, "versions": {}, "reason": ""}
    return CellResult(verdict=verdict, **plain | values | fixed)


def among(others, *chosen):
    return st.tuples(st.lists(others, max_size=6), *chosen).flatmap(lambda x: st.permutations([*x[0], *x[1:]]))


SOUND = (Verdict.PASS, Verdict.XFAIL)
SKIP = (Verdict.SKIP,)
FAULTS = tuple(verdict for verdict in Verdict if verdict.is_fault)


@given(among(cell(), cell(FAULTS) | cell((Verdict.PASS,), failed=True)))
def test_a_failure_is_always_1(cells):
    assert exit_status(cells) == exit_status(cells, incomplete=["x"]) == 1


@given(st.lists(cell(SKIP), max_size=6))
def test_a_run_in_which_nothing_ran_is_incomplete(cells):
    assert exit_status(cells) == 3


@given(
    among(
        cell(SKIP) | cell(SOUND, is_reference=True, ranks=1),
        causes.filter(lambda x: x is not SkipCause.NOT_APPLICABLE).flatmap(
            lambda x: cell(SKIP, is_reference=False, skip_cause=x)
        ),
    )
)
def test_so_is_one_in_which_only_the_reference_ran(cells):
    assert exit_status(cells) == 3


@given(st.data(), causes.filter(lambda x: x is not SkipCause.NOT_APPLICABLE))
def test_under_strict_an_accepted_gap_or_a_skipped_cell_is_never_0(data, cause):
    accepted = [Unexamined(item="x", reason="", name="x", accepted=True)]
    lacking = cell(SOUND, strict=True, not_examined=accepted) | cell(SKIP, strict=True, skip_cause=cause)
    assert exit_status(data.draw(among(cell(), lacking))) != 0


@given(among(cell(SOUND + SKIP), cell((Verdict.INCONCLUSIVE,))))
def test_an_inconclusive_cell_is_3(cells):
    assert exit_status(cells) == 3


@given(st.data(), st.sampled_from([{"variant": "y"}, {"is_too_large": True}]), st.booleans())
def test_a_variant_that_never_ran_or_a_cell_that_did_not_fit_is_3_unless_accepted(data, what, accepted):
    alike = {"case": "a", "is_reference": False, "strict": False, "converted": True}
    lacking = cell(SKIP, skip_cause=SkipCause.MACHINE, may_be_skipped=accepted, **alike, **what)
    assert exit_status([data.draw(cell(SOUND, **alike)), data.draw(lacking)]) == (0 if accepted else 3)


@given(among(cell(SOUND, probes=[]) | cell(SKIP, skip_cause=SkipCause.NOT_APPLICABLE), cell(SOUND, probes=[])))
def test_sound_cells_are_0_unless_the_run_knows_better(cells):
    assert [exit_status(cells), exit_status(cells, incomplete=["x"]), exit_status(cells, errors=["x"])] == [0, 3, 2]
