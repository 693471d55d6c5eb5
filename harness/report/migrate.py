"""Brings a report of an earlier layout into today's. Nothing else knows the earlier ones.

Layout 1 kept some facts only inside its sentences, so this is the one place that reads a sentence.
"""

import math
import re
from typing import Any

from harness import registry
from harness.core.finding import LINKS_IN_FILES, Link, Verdict
from harness.support.dtypes import QUANTIZED, QUANTIZED_KEY, precision_name
from harness.support.errors import USAGE_ERROR

LAYOUT = 3
_TAG = re.compile(r" \[([a-z-]+)\](?=$|[.;])")
_OF_FILES = {"tokenizer": Link.TOKENIZER, "weights": Link.WEIGHTS, "settings": Link.SETTINGS, "audit": Link.SETTINGS}


def migrate(report: dict[str, Any]) -> dict[str, Any]:
    for step in (_from_layout_1, _from_layout_2)[report.get("layout", 1) - 1 :]:
        report = step(report) | {"layout": LAYOUT}
    return report


def _from_layout_2(report: dict[str, Any]) -> dict[str, Any]:
    """Tensor parallel was the only kind."""
    return report | {"cells": [x | {"parallel": "tensor" if x["ranks"] > 1 else None} for x in report.get("cells", [])]}


def _from_layout_1(report: dict[str, Any]) -> dict[str, Any]:
    # The first reports have their error among the reasons for being incomplete.
    errors = report.get("errors") or (report.get("incomplete", []) if report.get("exit_status") == USAGE_ERROR else [])
    return report | {"errors": errors, "cells": list(map(_cell, report.get("cells", [])))}


def _cell(cell: dict[str, Any]) -> dict[str, Any]:
    probes, reason, notes = list(map(_probe, cell.get("probes", []))), cell["reason"], cell.get("notes", [])
    faults = [at for at, probe in enumerate(probes) if Verdict(probe["verdict"]).is_fault]
    cause = next((at for at in faults if f"{probes[at].get('reason')} [{probes[at]['probe']}]" in reason), None)
    suspects = [name for name in cell.get("link", "").partition(",")[0].split(" or ") if name]
    if suspects and cause is not None and probes[cause]["link"] in LINKS_IN_FILES:
        suspects = [probes[cause]["link"]]
    on_own_weights = any(probe["link"] in (Link.GRAPH, Link.KERNELS) for probe in probes)
    explain, count = re.subn(
        r"^harness (run|check) ", "harness explain ", cell.get("again", "").replace(" --static", "")
    )
    migrated = {
        "probes": probes,
        "summary": _TAG.sub("", reason),
        "cause": cause,
        "suspects": suspects,
        "tests": Link.MODEL if cell.get("server") else Link.GRAPH if on_own_weights else Link.CONVERSION,
        "precision": _precision(cell),
        "explain": explain if count and suspects and not cell.get("server") else "",
        "clues": [note for note in notes if "overflows" in note],
        "skip_cause": "not-applicable" if cell.get("impossible") else cell.get("skip_cause"),
        "quality": cell.get("quality") or _quality(cell),
        "not_examined": [
            x | {"never_asked": x["reason"].endswith("probe did not run")} for x in cell.get("not_examined", [])
        ],
    }
    if cell["verdict"] == Verdict.XFAIL:
        seen = [_TAG.sub("", note.removeprefix("Seen: ")) for note in notes if note.startswith("Seen: ")]
        link = next((note.removeprefix("See ") for note in notes if note.startswith("See ")), "")
        migrated["known_fault"] = {"reason": reason.partition(": ")[2], "seen": seen, "link": link}
        migrated["notes"] = [note for note in notes if not note.startswith(("Seen: ", "See "))]
    return cell | migrated


def _probe(probe: dict[str, Any]) -> dict[str, Any]:
    name, link = probe["probe"], probe.get("link", Link.CONVERSION)
    if name in _OF_FILES and link != Link.SHARDING:
        link = Link.WEIGHTS if probe["verdict"] == Verdict.DEGENERATE else _OF_FILES[name]
    today = next((vars(x) for check in registry.checks() for x in check.probes if x.name == name), {})
    kind = {"kind": "files"} if link in LINKS_IN_FILES else {}
    return today | {"required": False} | kind | probe | {"link": link}


def _precision(cell: dict[str, Any]) -> str:
    file_type, dtype = cell.get("file_type", ""), cell["dtype"]
    if cell["device"] == "server" and file_type:
        return str(file_type)
    return precision_name(file_type, QUANTIZED if dtype == QUANTIZED_KEY else dtype)


def _quality(cell: dict[str, Any]) -> dict[str, Any] | None:
    """The first reports have only two of its figures."""
    if cell.get("kl") is None:
        return None
    unknown = dict.fromkeys(("kl_p99", "perplexity", "reference_perplexity"), math.nan)
    known = {"kl": cell["kl"], "changed_tokens": cell["changed_tokens"]}
    return known | unknown | {"kl_interval": None, "tokens": 0, "on_text": False}
