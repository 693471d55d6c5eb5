"""Holds the chat template that a server shows to the reference's, in every branch. A few requests reach only some."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from harness.checks.serving.heard import TEMPLATE
from harness.checks.serving.texts import texts_in
from harness.core.check import Evidence, ModelCheck
from harness.core.finding import WITH_THE_REFERENCE, Finding, Link, not_examined
from harness.core.step import Context, step
from harness.instances.server.answers import Description
from harness.instances.server.client import ServerClient

if TYPE_CHECKING:
    from harness.sources.recorded import Files

_NAME = "the served chat template"


@dataclass(frozen=True)
class _Compared:
    item: Finding | None


class ServedTemplate(ModelCheck):
    link = Link.REQUEST
    needs = (ServerClient,)

    async def follow_up(self, files: "Files", evidence: Evidence) -> _Compared | None:
        own = said.template if (said := evidence.get(Description)) else ""
        expected, reference = texts_in(files.recorded.golden).template, files.recorded.reference
        if not (own and expected) or own.strip() == expected.strip():
            return None
        if not (reference.path and files.with_engine.versions.get("transformers")):
            return _Compared(not_examined(_NAME, "its text is not the reference's", advice=WITH_THE_REFERENCE))
        job = compare_template(str(reference.path), reference.fingerprint.get("tokenizer", ""), own)
        return _Compared(await reference.run(job, "comparing the chat template"))

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        said, compared = evidence.get(Description), evidence.get(_Compared)
        if said and compared and (item := compared.item):
            advice = said.advice.get("template", "") if item.verdict.is_fault else item.advice
            checked_by = (TEMPLATE.name,) if item.checked_by else ()
            yield replace(item, subject=_NAME, checked_by=checked_by, link=Link.REQUEST, advice=advice)


@step
def compare_template(_: Context, reference: str, fingerprint: str, template: str) -> Finding | None:
    """`fingerprint` is that of the reference's tokenizer, for the cache."""
    from harness.tokenizer.base import TemplateAlone
    from harness.tokenizer.templates import template_item
    from harness.tokenizer.tokenizing import load_tokenizer

    return template_item(TemplateAlone(template), load_tokenizer(reference), [])
