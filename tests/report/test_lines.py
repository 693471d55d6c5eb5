"""Single lines of the terminal that a newcomer could misread."""

from harness.checks.decoding.check import GREEDY
from harness.cluster.commands import Activity
from harness.core.finding import Finding, Verdict
from harness.report.exhibits import Texts
from harness.report.model import CellResult
from harness.report.terminal import Display
from harness.report.text import text_lines


def test_the_example_is_one_that_the_reference_answers_if_there_is_any():
    def example(*texts):
        probes = [Finding("greedy", Verdict.MISMATCH, probe=GREEDY)]
        return text_lines(CellResult.model_construct(probes=probes, texts=list(texts)))[0].split()

    silent = Texts(prompt="silent", expected=["</s>"], actual=["a", "b"], parts_at=0)
    answered = Texts(prompt="answered", expected=["a", "b"], actual=["a", "c"], parts_at=1)
    assert example(silent, answered) == ["prompt", '"answered"']
    assert example(silent) == ["prompt", '"silent"']


def test_a_step_that_still_runs_is_not_called_done(capsys):
    Display().running(
        [Activity("a: noise", "", 6, 0.4, None, "noise"), Activity("b: noise", "", 6, 0.999, None, "noise")]
    )
    assert capsys.readouterr().err.splitlines() == ["a: noise (6 s so far, 40% done)", "b: noise (6 s so far)"]
