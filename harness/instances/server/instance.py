"""A model behind a server: one that is running, or one that rank 0 starts for all of a cell's ranks."""

import contextlib
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.core.finding import FaultKind, Finding, Probe, SkipCause, Verdict
from harness.core.instance import Instance, InstanceFailed, Observed, RankState, TextGeneration
from harness.core.step import Context
from harness.core.trace import ProbeRun, Trace
from harness.golden.golden import Golden
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import Connection, Refused, ServerFault
from harness.instances.server.dialect import Dialect, connect, making_sense
from harness.instances.server.launching import Launch, LaunchedServer
from harness.protocol import Load, Loaded, Unsupported
from harness.support.messages import Message, Phrase
from harness.support.urls import KEY_VARIABLE


class ServerInstance(Instance):
    """It offers a `ServerClient`, and `TextGeneration` where the server takes ids and lists them."""

    def __init__(
        self, context: Context, dialect: Dialect, golden: Golden, ranks: Callable[[], Sequence[RankState]] = list
    ) -> None:
        with making_sense():
            self._client, self._ranks = ServerClient(dialect, golden, context.progress), ranks
        generates = dialect.takes_ids and dialect.top and dialect.completes
        super().__init__(context, dict.fromkeys([ServerClient, *([TextGeneration] if generates else [])], self._client))

    def run(self, probe: Probe[Any], ask: Callable[[], ProbeRun]) -> ProbeRun:
        try:
            with making_sense():
                return ask()
        except Refused as refusal:
            return ProbeRun(skipped=str(refusal))

    def observed(self) -> Observed:
        said = replace(self._client.description, unsent=self._client.unsent)
        return Observed(
            offers=frozenset(self.capabilities),
            traces=[Trace(loaded=Loaded(computed=said.precision.dtype), probes=self.runs)],
            ranks=self._ranks(),
            details=[said],
            server=said.title,
            requests=self._client.dialect.connection.requests,
            versions={said.package: said.version} if said.package and said.version else {},
        )


@dataclass(frozen=True, kw_only=True)
class Url:
    """The way to a server that is running."""

    url: str
    model: str | None
    dialects: tuple[str, ...]
    timeout: float  # of one request
    allow_reload: bool

    def connect(self) -> Dialect:
        connection = Connection(self.url, self.timeout, os.environ.get(KEY_VARIABLE, ""))
        return connect(connection, self.model, self.dialects, allow_reload=self.allow_reload)

    @contextlib.contextmanager
    def open(self, context: Context, golden: Golden) -> Iterator[Instance]:
        try:
            yield ServerInstance(context, self.connect(), golden)
        except ServerFault as fault:
            raise _failed(fault.verdict, Message(f"the server at {self.url} ", fault.reason)) from None


@dataclass(frozen=True, kw_only=True)
class Launching:
    """The way to a server that the harness starts."""

    launcher: str  # module:Class, a `LaunchedServer`
    path: str
    dtype: str
    options: dict[str, Any]
    dialects: tuple[str, ...]
    timeout: float  # of one request
    memory_limit: int | None  # of one rank

    @contextlib.contextmanager
    def open(self, context: Context, golden: Golden) -> Iterator[Instance]:
        is_on_one_host = context.gather("place", int(os.environ["LOCAL_RANK"])) == list(range(context.ranks))
        if context.device == "cuda" and not is_on_one_host:
            raise Unsupported("the harness starts a server on one host, with a GPU for each rank")
        try:
            with self._started(context, golden) if context.rank == 0 else contextlib.nullcontext() as instance:
                yield instance or Instance(context, {})
        finally:
            context.gather("done", True)  # the other ranks keep their cores and GPUs for the server

    @contextlib.contextmanager
    def _started(self, context: Context, golden: Golden) -> Iterator[Instance]:
        load = Load(
            path=self.path,
            task=golden.facts.task,
            dtype=self.dtype,
            device=context.device,
            threads=context.threads,
            ranks=context.ranks,
            shared_gpu=context.shared_gpu,
            timeout=self.timeout,
            options=self.options,
        )
        longest = max(len(entry.prompt) + len(entry.target) for entry in golden.entries)
        launch = Launch(load, str(context.folder), longest, self.memory_limit, context.progress)
        context.progress("loading")
        server: LaunchedServer = pkgutil.resolve_name(self.launcher)(launch)
        with contextlib.closing(server):
            try:
                server.wait()
                dialect = connect(Connection(server.url, self.timeout), None, self.dialects)
                yield ServerInstance(context, dialect, golden, server.ranks)
            except ServerFault as fault:
                cause, log = server.cause_of(fault)
                raise _failed(cause.verdict, cause.reason, log, server.ranks()) from None


def _failed(verdict: Verdict, reason: Phrase, log: str = "", ranks: Sequence[RankState] = ()) -> InstanceFailed:
    cause = SkipCause.MACHINE if verdict is Verdict.SKIP else None
    finding = Finding("", verdict, reason, kind=FaultKind.EXCEPTION, skip_cause=cause)
    return InstanceFailed(Observed(findings=[finding], log=log, ranks=ranks))
