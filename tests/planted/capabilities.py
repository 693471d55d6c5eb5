"""Backends that offer a capability, rightly and wrongly."""

import contextlib

from harness.backends.capabilities import UnoptimizedGraph
from tests.planted.engines import Engine


class Undeclared(Engine):
    def unoptimized(self):
        return contextlib.nullcontext()


class Declared(Undeclared):
    capabilities = (UnoptimizedGraph,)


class Mistyped(Engine):
    capabilities = (UnoptimizedGraph,)

    def unoptimised(self):
        return contextlib.nullcontext()
