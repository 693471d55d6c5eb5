"""Brings a golden of an earlier format into today's. Nothing else knows the earlier ones.

Format 2 added the weights, 3 the config and the head, 4 expert routing, and 5 what servers need. Format 6 keeps
each of those as a named part.
"""

import re
from typing import Any

from harness.golden import store
from harness.golden.declared import EXPERTS, values_in
from harness.golden.parts import Packed, stored_parts

_UNREACHED = re.compile(r"the (?P<name>.+) of (?P<length>[\d,]+) tokens(?:; set long_cap to (?P<needed>\d+))?")
_WINDOW = re.compile(r"(?P<file>.+), from (?P<start>\S+) s", re.S)


def migrate(version: int, description: dict[str, Any], arrays: store.Arrays) -> tuple[dict[str, Any], store.Arrays]:
    if version >= 6:
        return description, arrays
    parts, part_arrays = stored_parts(_parts(description, arrays))
    migrated = {
        "facts": _facts(description["facts"]),
        "provenance": _provenance(description["provenance"], has_head=bool(description.get("declared"))),
        "entries": [_entry(description, *entry) for entry in description["entries"]],
        "choices": description.get("choices", []),
        "precisions": description["precisions"],
        "rounded_beams": description.get("rounded_beams", {}),
        "parts": parts,
    }
    return migrated, {**arrays, **part_arrays}


def _parts(description: dict[str, Any], arrays: store.Arrays) -> dict[str, Packed]:
    def under(folder: str) -> dict[str, Any]:
        return {name.removeprefix(folder): array for name, array in arrays.items() if name.startswith(f"{folder}/")}

    parts, weights, declared = {}, description.get("weights"), description.get("declared")
    if description["beams"]:
        parts["beams"] = Packed(description["beams"])
    if weights:
        parts["checksums"] = Packed(weights, under("weights"))
    if declared:
        parts["settings"] = Packed(declared)
    if texts := description.get("wording"):
        parts["requests"] = Packed(texts)
    has_experts = any(".experts." in name for name, *_ in weights or ()) or any(values_in(declared or {}, EXPERTS))
    if routes := under("routes"):
        parts["routes"] = Packed({place.removeprefix("/"): place for place in routes}, routes)
    elif description.get("has_routes") or not has_experts:
        parts["routes"] = Packed(None)
    return parts


def _facts(facts: dict[str, Any]) -> dict[str, Any]:
    limits = [found for text in facts.get("unreached", []) if (found := _UNREACHED.fullmatch(text))]
    unreached = [
        {"name": x["name"], "length": int(x["length"].replace(",", "")), "long_cap": int(x["needed"] or 0)}
        for x in limits
    ]
    return facts | {"unreached": unreached}


def _provenance(provenance: dict[str, Any], *, has_head: bool) -> dict[str, Any]:
    fingerprint, model = provenance["fingerprint"], provenance["model"]
    # Format 1 has only a hub model's id and commit, or a folder's last name.
    named = {"model" if provenance["revision"] else "folder": model, "revision": None}
    if "architecture" in fingerprint:
        named = {"model": None, "revision": None}
    return provenance | {"named": provenance.get("named") or named, "not_recorded": [] if has_head else ["modules"]}


def _entry(
    description: dict[str, Any], name: str, group: str, kind: str, prompt: int, target: int, text: str
) -> dict[str, Any]:
    entry = {"name": name, "group": group, "kind": kind, "prompt": prompt, "target": target, "text": text}
    entry["token_types"] = description.get("token_types", {}).get(name, [])
    entry["clip"] = description.get("clips", {}).get(name, "")
    if entry["clip"] and (window := _WINDOW.fullmatch(text)):
        entry |= {"audio_file": window["file"], "starts_at": float(window["start"])}
    return entry
