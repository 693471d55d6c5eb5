"""A real run with hostile text in it, in every form that a report takes."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import harness
from harness.case.options import Settings
from harness.report.changes import what_changed
from harness.report.evidence import points_to_plot
from harness.report.files import write_all
from harness.report.merge import merge
from harness.report.terminal import show_report
from harness.runner.run import Run
from tests.helpers import make_case, write_case
from tests.models import LLAMA
from tests.planted.checkpoints import edited_checkpoint

HOSTILE = (
    "=1+1 </script><img src=x onerror='window.hacked=1'><script>window.hacked=1</script> "
    "]]> ``` | [x](http://127.0.0.1/) [bold]b[/bold] \x1b[2J \x00 \u202e {{ 7*7 }} &amp;"
)
WRONG = "model.layers.1.self_attn.o_proj.weight"
SAMPLE = Path(__file__).parents[1] / "formats/report-1"


@pytest.fixture(scope="module")
def hostile(pool, tmp_path_factory):
    variants = {
        "sound": {"backend": "ctranslate2", "dtypes": ["float32", "bfloat16"]},
        "wrong": {"backend": "tests.planted.engines:StopsOneShort", "load": {"engine": "transformers"}},
        HOSTILE: {"backend": "tests.planted.engines:Babbles", "load": {"says": HOSTILE}},
    }
    values = {"reference": {"architecture": LLAMA}, "inputs": {"prompts": [HOSTILE, "a b c"]}, "variants": variants}
    case = replace(make_case("x", values), has_file=True, name="=cmd|'<b>x'")
    folder = tmp_path_factory.mktemp("hostile")
    return Run(pool, Settings(ranks=1, report_dir=folder, goldens=folder)).run_cases([case]), folder


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    def opened(path):
        tab, problems = browser.new_context(offline=True).new_page(), []
        tab.on("pageerror", problems.append)
        tab.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
        tab.goto(path.as_uri())
        return tab, problems

    # No name resolves, so the browser's own background traffic goes nowhere either.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield opened


def test_junit(hostile):
    suite = ElementTree.parse(hostile[1] / "junit.xml").find("testsuite")
    assert [[child.tag for child in test] for test in suite] == [[], ["skipped"], ["failure"], ["failure"]]
    assert "<img src=x" in suite[3][0].get("message")


def test_csv_holds_no_formula(hostile):
    rows = list(csv.DictReader((hostile[1] / "cells.csv").open(newline="")))
    assert [row["verdict"] for row in rows] == ["pass", "skip", "mismatch", "crash"]
    assert not [cell for row in rows for cell in row.values() if cell.startswith(("=", "+", "-", "@"))]
    assert rows[3]["variant"].startswith("'=1+1")


def test_markdown_holds_no_markup_of_the_users(hostile):
    html = MarkdownIt().enable("table").render((hostile[1] / "summary.md").read_text())
    assert not [tag for tag in ("<img", "<script", "<a ", "<b>") if tag in html]
    assert (html.count("<td>"), html.count("<pre>")) == (12, 2)  # four rows: variant, precision, verdict


def test_the_terminal_gets_no_control_code_and_no_markup(hostile, capsys):
    show_report(hostile[0], verbose=True)
    shown = capsys.readouterr().out
    assert "[bold]b[/bold] \\x1b[2J \\x00 \\u202e" in shown
    assert not set(shown) & set("\x1b\x00\u202e")
    assert shown.splitlines()[-1].startswith("Find the cause: harness explain x --variants")


def test_merging_never_hides_a_failure(hostile, tmp_path):
    report, folder = hostile
    later = report.model_copy(deep=True)
    for cell in later.cells:
        cell.verdict, cell.failed = type(cell.verdict)("skip" if cell.variant == "sound" else "pass"), False
    later.cells.append(report.cells[0].model_copy(update={"case": "other"}))
    merged = merge([(report, folder), (later, folder)], tmp_path)
    assert [cell.verdict for cell in merged.cells] == ["pass", "skip", "mismatch", "crash", "pass"]
    assert (merged.exit_status, (tmp_path / merged.cells[0].trace).exists()) == (1, True)


def test_what_changed_since_the_last_run(hostile):
    old, new = hostile[0], hostile[0].model_copy(deep=True)
    assert what_changed(old, new) == []
    new.cells[0].probes[1] = replace(new.cells[0].probes[1], used=0.9)
    new.cells[2] = old.cells[0].model_copy(update={"variant": "wrong"})
    assert [change.kind for change in what_changed(old, new)] == ["fixed", "error grew"]
    assert [change.kind for change in what_changed(new, old)] == ["newly failing"]
    assert [x.text for x in what_changed(old, old.model_copy(update={"cells": []}))] == [
        "this run lacks 3 of its cells"
    ]


def test_against_compares_two_runs_that_both_pass(run, call, tmp_path):
    for name, stored in (("old", "float32"), ("new", "int8")):
        variants = {"x": {"backend": "ctranslate2", "convert": {"quantization": stored}}}
        assert run(LLAMA, variants, report_dir=tmp_path / name).exit_status == 0
    (tmp_path / "new/report.html").unlink()
    changed = call("report", "new", "--against", "old")
    same = call("report", "old", "--against", "old")
    assert (changed.returncode, (tmp_path / "new/report.html").exists()) == (0, True)
    assert "0 of 8 outputs changed; KL 0.0e+00; probes" in same.stdout
    assert "of 8 outputs changed (prompt" in changed.stdout and " MiB" in changed.stdout


def test_a_newer_report_is_refused(tmp_path):
    stored = json.loads((SAMPLE / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(harness.HarnessError, match="has format 2, and this release reads up to 1"):
        harness.load_results(tmp_path)


def test_results_in_python(hostile, folders, tmp_path):
    results = harness.load_results(hostile[1])
    assert [(cell.verdict, cell.failed) for cell in results.cells][:3] == [
        ("pass", False),
        ("skip", False),
        ("mismatch", True),
    ]
    assert results.to_dataframe().query("failed")["verdict"].tolist() == ["mismatch", "crash"]
    with pytest.raises(AssertionError, match=r"FAIL .* wrong \(float32\) · conversion: mismatch"):
        results.assert_passed()

    variants = {"x": {"backend": "ctranslate2"}}
    case = write_case(tmp_path, "tiny-llama", reference={"architecture": LLAMA}, variants=variants)
    skipped = harness.run_cases(case, dtypes="bf16", report_dir=tmp_path, goldens=tmp_path.parent / "shared-goldens")
    with pytest.raises(AssertionError, match="no cell ran"):
        skipped.assert_passed()


def test_the_page_shows_hostile_text_as_text(hostile, page):
    tab, problems = page(hostile[1] / "report.html")
    assert tab.inner_text("h1").startswith("2 of 3 cells that ran failed.")
    for link in tab.locator(".grid a").all():
        link.click()
    tab.wait_for_selector("#cell-0 .plot[data-kind=errors] .scatterlayer .point")
    assert "<script>window.hacked=1</script>" in tab.inner_text("#cell-0 .texts")
    assert tab.locator("#cell-2 mark").count() > 0
    assert (tab.evaluate("window.hacked"), tab.locator("img").count(), problems) == (None, 0, [])

    def look(state):
        style = "x => [getComputedStyle(x).borderStyle, getComputedStyle(x, '::before').content, x.innerText]"
        return tab.locator(f".grid .{state}").first.evaluate(style)

    assert all(skip != passed for skip, passed in zip(look("skip"), look("pass"), strict=True))


def test_a_page_of_500_cells_draws_only_what_is_opened(hostile, page, tmp_path):
    report = hostile[0].model_copy()
    report.cells = [cell.model_copy(update={"asked": {"numpy": f"2.{n}"}}) for n in range(125) for cell in report.cells]
    write_all(report, tmp_path)
    tab, problems = page(tmp_path / "report.html")
    assert tab.locator(".grid a").count() == tab.locator("details.cell").count() == 500
    assert tab.locator(".js-plotly-plot").count() <= 6
    tab.click("a[href='#cell-496']")
    tab.wait_for_selector("#cell-496 .scatterlayer .point")
    assert problems == []


@pytest.fixture
def large(run, folders, tmp_path):
    """The tensors are those of a real run, repeated to the 80 layers of a model of 70 billion parameters."""
    reference, converted = folders(LLAMA, "int8")
    other = edited_checkpoint(reference, tmp_path / "other", weights=lambda x: x.update({WRONG: 1.5 * x[WRONG]}))
    variant = {"backend": "ctranslate2", "path": str(converted), "dtypes": ["float32", "int8"]}
    report = run({"model": str(other)}, {"x": variant})
    first = [x for x in report.cells[1].tensors if ".layers.0." in x.name]
    more = [replace(x, name=x.name.replace(".0.", f".{n}.")) for n in range(2, 80) for x in first]
    report.cells[1].tensors += more
    write_all(report, tmp_path / "large")
    return report


def test_the_chain_and_the_map_of_weights_at_a_real_models_size(large, page, tmp_path):
    tab, problems = page(tmp_path / "large/report.html")
    tab.locator(".grid a").last.click()
    links = tab.locator("#cell-1 .chain li").evaluate_all("xs => xs.map(x => [x.dataset.link, x.dataset.state])")
    assert next(name for name, state in links if state == "broken") == "weights" and links[-1][1] != "sound"
    assert tab.locator("#cell-1 .map td[title]").count() == len(large.cells[1].tensors) > 700
    (wrong,) = tab.locator("#cell-1 .map .wrong").all()
    assert wrong.is_visible() and wrong.get_attribute("title").startswith(WRONG)
    assert (tab.evaluate("document.body.scrollWidth <= innerWidth"), problems) == (True, [])


def test_a_plot_keeps_a_late_fault():
    points = points_to_plot([1e-6] * 1999 + [0.5])
    assert (len(points), points[-1]) == (400, 0.5)
