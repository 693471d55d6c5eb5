"""CTranslate2's own hypotheses, workarounds and reproducer."""

from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from harness.engines.ctranslate2 import hypotheses, sharding
from harness.engines.ctranslate2.folder import read_folder
from harness.explain.explainer import Explainer, Hypothesis, Script, Workaround
from harness.explain.modules import first_module
from harness.explain.observations import Shrunk
from harness.explain.subject import Cause, Subject, Untested


class CTranslate2Explainer(Explainer):
    def first_hypotheses(self) -> Iterator[Hypothesis]:
        if self.subject.artifact.non_finite():
            yield "non-finite weights", hypotheses.non_finite_weights
        if self.subject.cell.ranks > 1:
            yield "attention weights split at the wrong rows", hypotheses.split_at_the_wrong_rows

    async def first_module(self, subject: Subject) -> Cause | None:
        return await first_module.by_silencing(subject, "harness.engines.ctranslate2.silencing:SilencedFolder")

    def last_hypotheses(self) -> Iterator[Hypothesis]:
        if self.subject.target.is_users and not self.subject.sound_on_one_rank:
            yield "a folder that differs from a fresh conversion", hypotheses.unlike_a_fresh_conversion

    def workarounds(self) -> AsyncIterator[Workaround] | None:
        return hypotheses.workarounds(self.subject) if self.subject.cell.ranks > 1 else None

    async def script(self, shrunk: Shrunk) -> Script:
        subject, folder = self.subject, read_folder(self.subject.artifact.path)
        if folder.adds_to_source("bos") or folder.adds_to_source("eos"):
            raise Untested("this folder adds tokens to each source, so a script could not send the ids that fail")
        mpirun = subject.run.asking(subject.loading).own_mpi
        given_start = folder.special_tokens().get("decoder_start_token", "") is None
        values = {"given_start": given_start, "mpirun": mpirun and str(mpirun.path), "flags": sharding.FLAGS}
        return Script(Path(__file__).with_name("reproducer.py.jinja"), values, (sharding.SOURCE,) if mpirun else ())
