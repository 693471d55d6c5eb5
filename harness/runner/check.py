"""Makes a case of what `check` and `compare` are given in place of a case file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from harness import registry
from harness.case.case import Case, build_case
from harness.case.hub_names import hub_name, is_on_hub, without_the_site
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.engine import EngineOptions
from harness.reference.checkpoint_files import weight_files
from harness.runner.selection import choose_device
from harness.sources.hub import find_on_hub
from harness.support.dtypes import dtype_name
from harness.support.errors import HarnessError
from harness.support.urls import is_url


def case_for_check(asked: CheckOptions, pool: Pool, settings: Settings) -> Case:
    variant = variant_for_check(asked, pool, settings)
    if asked.url:
        return case_with(asked, {registry.SERVER: variant})
    engine = registry.engines()[variant["backend"]]
    is_a_checkpoint = engine.name == registry.REFERENCE and asked.converted and not asked.engine
    name = "checkpoint" if is_a_checkpoint else engine.usual.name or engine.name
    return case_with(asked, {name: variant})


def variant_for_check(asked: CheckOptions, pool: Pool, settings: Settings) -> dict[str, Any]:
    if is_url(without_the_site(asked.reference)):
        raise HarnessError("Name the original model first, as a hub id or a folder, and then the server's URL.")
    reference = Path(asked.reference)
    if reference.is_file():
        raise HarnessError(
            f"{reference} is a file. Name the original model first, as a hub id or a folder, and then its conversion."
        )
    if asked.url:
        return _served(asked, settings)
    if asked.weights or asked.served_model or asked.allow_reload or asked.heavy:
        raise HarnessError(
            "--weights, --served-model, --allow-reload and --heavy are for a server. Give its URL, or drop them."
        )
    if asked.converted and is_on_hub(str(asked.converted), Path.cwd()):
        model = find_on_hub(str(asked.converted), asked.command_for)
        named = None if model.engine.name == registry.REFERENCE else model.engine.name
        asked = replace(asked, converted=model.fetch(EngineOptions()), engine=asked.engine or named)
    swapped = asked.converted and registry.owner_of(asked.converted) is registry.find(registry.REFERENCE)
    if swapped and not weight_files(reference) and (owner := registry.owner_of(reference)):
        raise HarnessError(f"{reference} is for {owner.title}. Name the original model first, and then its conversion.")
    splits_otherwise = not set(settings.parallel) <= set(registry.find(registry.DEFAULT).sharding.kinds)
    usual = registry.REFERENCE if splits_otherwise and not asked.converted else None
    engine = registry.for_check(asked.engine or usual, asked.converted)
    if (sharded := (settings.ranks or len(pool.cluster.resources)) > 1) and asked.static:
        raise HarnessError("--static runs no model, so it has nothing to shard. Leave out --ranks, or --static.")
    variant: dict[str, Any] = {"backend": engine.name}
    variant |= {"parallel": list(settings.parallel)} if settings.parallel else {"tensor_parallel": sharded}
    if asked.converted:
        precisions = engine.open(asked.converted, EngineOptions()).precisions(choose_device(settings, pool.cluster))
        dtypes = list(map(dtype_name, precisions))
        return variant | {"path": str(asked.converted), "dtypes": dtypes[-1:] if asked.static else dtypes}
    return variant | {"convert": engine.converter.serving(settings.dtypes) if engine.converter else {}}


def _served(asked: CheckOptions, settings: Settings) -> dict[str, Any]:
    flags = {"--static": asked.static, "--engine": asked.engine, "--parallel": settings.parallel}
    for flag, given in (flags | {"--ranks": (settings.ranks or 1) > 1}).items():
        if given:
            raise HarnessError(f"{flag} cannot change a server that is already running. Leave it out.")
    keys = {"url": asked.url, "served_model": asked.served_model, "path": asked.weights and str(asked.weights)}
    return {
        key: value
        for key, value in (keys | {"allow_reload": asked.allow_reload, "heavy": asked.heavy}).items()
        if value
    }


def case_with(asked: CheckOptions, variants: dict[str, dict[str, Any]]) -> Case:
    inputs = {key: getattr(asked, key) for key in ("source_language", "target_language", "long_cap", "max_new_tokens")}
    inputs |= {"file": asked.prompts and str(asked.prompts), "audio": list(map(str, asked.audio))}
    inputs["images"] = list(map(str, asked.images))
    inputs["text"] = asked.text and str(asked.text)
    if asked.static and (asked.limits or asked.text):
        raise HarnessError("--static runs no model, so it measures no quality. Leave out --static.")
    reference = {key: getattr(asked, key) for key in ("revision", "tokenizer", "trust_remote_code")}
    given = {key: x for key, x in {"skip": list(asked.skip), "mmproj": str(asked.mmproj or "")}.items() if x}
    on_hub = is_on_hub(asked.reference, Path.cwd()) and hub_name(asked.reference)
    return build_case(
        {
            "reference": reference | {"model": asked.reference},
            "inputs": {key: value for key, value in inputs.items() if value is not None},
            "limits": asked.limits,
            "variants": {name: x | given for name, x in variants.items()},
        },
        name=Path(on_hub.repository if on_hub else asked.reference).resolve().name,
        folder=Path.cwd(),
        source="check",
        command=("check", *asked.arguments()),
        has_file=False,
        static=asked.static,
    )
