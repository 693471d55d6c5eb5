"""Runs a mixture's probes on the expected routes, where its backend allows that, and keeps its own choices."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from harness.probes.client import BackendClient
from harness.probes.common import Named
from harness.protocol import Loaded, Unsupported
from harness.trace.routes import Routes, Routing
from harness.trace.trace import ProbeRun

_GENERATING = ("greedy", "stopping", "beam", "production")


def on_routes(probes: Named, client: BackendClient, loaded: Loaded, routes: Routes | None) -> Named:
    """In a rounded precision, text is generated on the engine's own routes, and so is what `compare` measures."""
    if not routes or not hasattr(client.backend, "route_by"):
        yield from probes
        return
    expected, own, is_exact = Routing(routes), Routing(), loaded.computed == "float32"

    def routed(routing: Routing, probe: Callable[[], ProbeRun]) -> ProbeRun:
        before = expected.compared.sum()
        with client.routed_by(routing):
            run = probe()
        return replace(run, follows_routes=bool(expected.compared.sum() > before) and not expected.lost)

    for name, probe in probes:
        yield name, partial(routed, expected if is_exact or name not in _GENERATING else own, probe)
        if name == "batched" and not is_exact:
            yield "own-routes", probe
    yield "routes", partial(_choices, expected)


def _choices(routing: Routing) -> ProbeRun:
    if routing.unlike:
        return ProbeRun(wrong=routing.unlike)
    if routing.lost or not routing.compared.any():
        raise Unsupported(routing.lost or "the engine's routers cannot be watched")
    if not routing.compared.all():
        return ProbeRun(
            wrong=f"it routes in {(routing.compared > 0).sum()} layers, and the reference in {len(routing.compared)}"
        )
    turned = f"{routing.turned:,} of {routing.compared.sum():,} routes differ, each at a tie" if routing.turned else ""
    return ProbeRun(overturned=routing.overturned.tolist(), turned=turned)
