"""The one judge, on findings alone."""

from dataclasses import replace

import pytest

from harness.core.cell import Cell, Scope
from harness.core.conclude.conclude import conclude
from harness.core.conclude.conclusion import EarlierCells, Judged
from harness.core.conclude.known_faults import Declaration
from harness.core.finding import (
    SETTINGS,
    Control,
    FaultKind,
    Finding,
    Link,
    Probe,
    Sharpness,
    SkipCause,
    Verdict,
    checked,
    not_examined,
    out_of_scope,
    skipped,
    wrong,
)
from harness.core.harmless import HarmlessKeys
from harness.core.parallel import Layout
from harness.report.model import link_text

EXACT, BLUNT = Sharpness(1e-5, is_exact=True), Sharpness(0.3)
DOUBT = wrong("rope.freq_base", "is 10,100, and the reference's is 10,000", SETTINGS, is_sure=False)


def output(verdict="pass", sharpness=EXACT, name="batched", link=Link.CONVERSION):
    if verdict in ("oom", "skip"):
        return Finding("", Verdict(verdict), kind=FaultKind.EXCEPTION)
    probe = Probe(name, sees_every_token=name == "batched")
    return Finding(name, Verdict(verdict), "off", used=0.5, sharpness=sharpness, probe=probe, link=link)


def concluded(*findings, cell=Cell("x", "float32"), earlier=EarlierCells(), declared=(), **more):  # noqa: B008
    return conclude(Judged(cell=cell, findings=findings, **more), earlier, declared)


@pytest.mark.parametrize(
    ("cells", "as_recorded", "link"),
    [
        (["ct2 float32 1 drift"], True, "conversion"),
        (["ct2 float32 1 drift"], False, "reference or conversion, not separated"),
        (["hf float32 1 pass", "ct2 float32 1 drift"], False, "conversion"),
        (["hf float32 1 drift", "ct2 float32 1 drift", "ct2 int8 1 drift"], False, "reference"),
        (["ct2 float32 1 drift", "ct2 int8 1 drift"], True, "conversion"),
        (["ct2 float32 1 pass", "ct2 int8 1 drift"], False, "precision"),
        (["ct2 float32 1 skip", "ct2 int8 1 drift"], True, "conversion or precision, not separated"),
        (["ct2 float32 1 pass", "ct2 int8 1 drift", "ct2 int8 2 drift"], True, "precision"),
        (["ct2 int8 1 pass", "ct2 int8 2 drift"], True, "sharding"),
        (["ct2 float32 1 oom", "ct2 float32 2 drift"], True, "conversion or sharding, not separated"),
        (["hf float32 2 drift"], True, "conversion or sharding, not separated"),
    ],
)
def test_the_first_broken_link(cells, as_recorded, link):
    done = {}
    for variant, dtype, ranks, verdict in map(str.split, cells):
        cell, reference = Cell(variant, dtype, Layout(int(ranks))), done.get(Cell("hf", "float32"))
        earlier = EarlierCells(
            reference=[reference.verdict] if reference else [],
            float32=done.get(cell.in_float32),
            one_rank=done.get(cell.on_one_rank),
        )
        facts = {"as_recorded": as_recorded, "is_reference": variant == "hf"}
        done[cell] = concluded(output(verdict), cell=cell, earlier=earlier, **facts)
    assert link_text(done[cell].links) == link


@pytest.mark.parametrize(("is_rounded", "link"), [(True, Link.WEIGHTS), (False, Link.CONVERSION)])
def test_wrong_weights_are_a_link_of_their_own_only_in_a_quantized_file(is_rounded, link):
    weights = Finding("weights", Verdict.DRIFT, kind=FaultKind.FILES, link=Link.WEIGHTS, probe=Probe("weights"))
    conclusion = concluded(weights, output("drift"), is_rounded=is_rounded)
    assert (conclusion.links, conclusion.suspects) == ([link], [Link.WEIGHTS])


@pytest.mark.parametrize("tests", [Link.CONVERSION, Link.MODEL], ids=["a file", "a server"])
@pytest.mark.parametrize(("sharpness", "verdict"), [(EXACT, "pass"), (BLUNT, "drift")], ids=["exact", "blunt"])
def test_only_output_that_is_exact_clears_a_doubt(tests, sharpness, verdict):
    conclusion = concluded(DOUBT, output(sharpness=sharpness, link=tests), tests=tests)
    is_noted = any("rope.freq_base is 10,100" in str(x.reason) for x in conclusion.findings if not x.subject)
    assert (conclusion.verdict, is_noted) == (verdict, verdict == "pass")


def test_the_cell_in_float32_clears_a_doubt_for_the_others_unless_it_saw_only_some_layers():
    def rounded_after(scope):
        exact = concluded(DOUBT, output(), cell=Cell("x", "float32", scope=scope))
        return concluded(DOUBT, output(sharpness=BLUNT), cell=Cell("x", "int8"), earlier=EarlierCells(float32=exact))

    assert [rounded_after(scope).verdict for scope in (Scope.WHOLE, Scope.FIRST_LAYERS)] == ["pass", "drift"]


def test_a_sure_fault_is_never_cleared():
    assert concluded(replace(DOUBT, in_doubt=""), output()).verdict == "drift"


def test_a_pass_takes_a_probe_that_judged_the_output():
    assert concluded(output(name="beam")).verdict == "inconclusive"
    assert concluded(output(name="beam"), cell=Cell("x", "float32", scope=Scope.FILES)).verdict == "pass"


def test_keeping_to_a_limit_that_is_too_wide_is_no_pass_and_leaving_it_is_a_fault():
    wide = replace(BLUNT, too_wide="only some weights are rounded")
    assert [concluded(output(x, wide)).verdict for x in ("pass", "drift")] == ["inconclusive", "drift"]


def test_an_item_is_checked_only_if_its_probe_ran():
    no_beams = replace(skipped("beam", SkipCause.ENGINE, "it has none"), probe=Probe("beam"))
    items = [checked(name, name) for name in ("batched", "beam", "greedy")]
    found = {x.subject: x.skip_cause for x in concluded(output(), no_beams, *items).findings if x.is_item}
    assert found == {"batched": None, "beam": SkipCause.ENGINE, "greedy": SkipCause.UNFINISHED}


@pytest.mark.parametrize(
    ("probes", "verdict"), [((), "xfail"), (("batched", "chunked"), "xfail"), (("batched",), "drift")]
)
def test_a_declaration_that_names_probes_excuses_those_alone(probes, verdict):
    findings = output("drift"), output("drift", name="chunked")
    assert concluded(*findings, declared=[Declaration(Verdict.DRIFT, probes=probes)]).verdict == verdict


def test_a_declared_fault_that_is_gone_fails():
    conclusion = concluded(output(), declared=[Declaration(Verdict.DRIFT)])
    assert (conclusion.verdict, conclusion.failed) == ("pass", True)


UNREAD = not_examined("the served weights", gap="served-weights")


@pytest.mark.parametrize(
    ("skip", "verdict"),
    [
        (not_examined("a key"), "inconclusive"),
        (skipped("a key", SkipCause.NOT_APPLICABLE, "a check calls it harmless"), "inconclusive"),
        (replace(skipped("greedy", SkipCause.ENGINE, "it refuses"), probe=Probe("greedy")), "inconclusive"),
        (replace(skipped("beam", SkipCause.MACHINE, "no part"), probe=Probe("beam", required=False)), "inconclusive"),
        (replace(skipped("beam", SkipCause.ENGINE, "it has none"), probe=Probe("beam", required=False)), "pass"),
        (HarmlessKeys("a file", {"it describes": ["name"]}).item("a key", "name"), "pass"),
        (out_of_scope("the tower", "the file is text only"), "pass"),
    ],
)
def test_whatever_is_skipped_is_a_gap_unless_it_is_listed_or_out_of_scope(skip, verdict):
    conclusion = concluded(output(), skip)
    assert (conclusion.verdict, conclusion.failed) == (verdict, False)
    assert concluded(output(), skip, accepted=[x.gap for x in conclusion.findings]).verdict == "pass"
    assert concluded(output("drift"), skip).verdict == "drift"


@pytest.mark.parametrize(
    ("sharpness", "used", "verdict"),
    [(BLUNT, [3, 2], "pass"), (BLUNT, [3, 0.9], "inconclusive"), (BLUNT, [], "inconclusive"), (EXACT, [], "pass")],
)
def test_a_limit_with_nothing_sharp_behind_it_has_to_fail_every_control(sharpness, used, verdict):
    controls = [Control("a fault", share) for share in used]
    assert concluded(output(sharpness=sharpness), unverified=UNREAD, controls=controls).verdict == verdict


@pytest.mark.parametrize(
    ("sizes", "own", "verdict"),
    [
        ({"mean_kl": 0.56}, {}, "pass"),
        ({"mean_kl": 1.4}, {}, "over-limit"),
        ({"mean_kl": 1.4}, {"mean_kl": 2}, "pass"),
        ({"mean_kl": 1.4}, {"changed_tokens": 1}, "over-limit"),
        ({"min_cosine": 0.91}, {}, "pass"),
        ({"min_cosine": 0.66}, {}, "over-limit"),
    ],
)
def test_faithful_but_ruined_is_no_pass(sizes, own, verdict):
    assert concluded(output(), sizes=sizes, own_limits=own).verdict == verdict


@pytest.mark.parametrize(
    ("kl", "declared", "verdict"),
    [(0.5, {}, "xfail"), (3, {}, "drift"), (3, {"mean_kl": 2.5}, "xfail"), (0.5, {"mean_kl": 0.1}, "drift")],
)
def test_a_declared_fault_has_a_size(kl, declared, verdict):
    declarations = [Declaration(Verdict.DRIFT, sizes=declared)]
    assert concluded(output("drift"), declared=declarations, sizes={"mean_kl": kl}).verdict == verdict


def test_a_declared_fault_does_not_excuse_a_gap():
    assert concluded(output("drift"), UNREAD, declared=[Declaration(Verdict.DRIFT)]).verdict == "inconclusive"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_declared_probe_that_did_not_run_is_not_taken_for_a_fault_that_has_gone(dtype):
    declared = [Declaration(Verdict.DRIFT, probes=["beam"], dtypes=[dtype])]
    without, with_it = (
        concluded(output(), *more, cell=Cell("x", dtype), declared=declared) for more in ([], [output(name="beam")])
    )
    assert (without.failed, "beam did not run" in str(without.reason)) == (True, True)
    assert (with_it.failed, "remove the `xfail`" in str(with_it.reason)) == (True, True)


def test_rounding_is_not_blamed_for_hiding_a_fault_whose_probe_did_not_run():
    declared = [Declaration(Verdict.DRIFT, probes=["beam"])]
    result = concluded(output(sharpness=BLUNT), cell=Cell("x", "int8"), declared=declared)
    assert "was not looked for: beam did not run" in str(result.findings[-1].reason)
