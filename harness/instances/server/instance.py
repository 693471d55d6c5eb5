"""A model behind a server: one that is running, or one that rank 0 starts for all of a cell's ranks."""

import contextlib
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core.finding import FaultKind, Finding, Probe, SkipCause, Verdict
from harness.core.instance import Instance, InstanceFailed, Observed, RankState, TextGeneration
from harness.core.parallel import Parallel
from harness.core.step import Context
from harness.core.trace import ProbeRun, Trace
from harness.golden.golden import Golden
from harness.instances.server.answers import Description
from harness.instances.server.client import EncoderClient, ServerClient
from harness.instances.server.connecting import connect
from harness.instances.server.connection import Connection, Refused, ServerFault
from harness.instances.server.dialect import Dialect, making_sense
from harness.instances.server.launching import Launch, LaunchedServer
from harness.instances.server.puppet import Puppets
from harness.protocol import Load, Loaded, Unsupported
from harness.support.errors import HarnessError
from harness.support.messages import Message, Phrase
from harness.support.urls import KEY_VARIABLE


class ServerInstance(Instance):
    """For a decoder it offers a `ServerClient`, and `TextGeneration` where the server takes ids and lists them."""

    def __init__(
        self,
        context: Context,
        dialect: Dialect,
        golden: Golden,
        more: Mapping[type, object],
        ranks: Callable[[], Sequence[RankState]] = list,
    ) -> None:
        with making_sense():
            self._client, self._ranks = ServerClient(dialect, golden, context.progress), ranks
        capabilities: dict[type, object] = {Description: self._client.description, **more}
        if golden.facts.task == "encoder":
            capabilities[EncoderClient] = EncoderClient(self._client)
        elif not dialect.generates:
            raise HarnessError(
                f"{dialect.title} only embeds or reranks, and the reference is a model that continues text."
            )
        else:
            generates = dialect.takes_ids and dialect.top and dialect.completes
            capabilities |= dict.fromkeys([ServerClient, *([TextGeneration] if generates else [])], self._client)
        super().__init__(context, capabilities)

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
    marks: tuple[type, ...] = ()  # capabilities that only say something of the run, such as `HeavyLoad`

    def connect(self) -> Dialect:
        connection = Connection(self.url, self.timeout, os.environ.get(KEY_VARIABLE, ""))
        return connect(connection, self.model, self.dialects, allow_reload=self.allow_reload)

    @contextlib.contextmanager
    def open(self, context: Context, golden: Golden) -> Iterator[Instance]:
        try:
            yield ServerInstance(context, self.connect(), golden, {mark: mark() for mark in self.marks})
        except ServerFault as fault:
            raise _failed(fault.verdict, Message(f"the server at {self.url} ", fault.reason)) from None


@dataclass(frozen=True, kw_only=True)
class Launching:
    """The way to a server that the harness starts."""

    launcher: str  # module:Class, a `LaunchedServer`
    path: str
    mmproj: str
    dtype: str
    parallel: Parallel | None
    options: dict[str, Any]
    dialects: tuple[str, ...]
    timeout: float  # of one request
    memory_limit: int | None  # of one rank
    case_folder: str
    marks: tuple[type, ...]  # as `Url` has them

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
            mmproj=self.mmproj,
            task=golden.facts.task,
            dtype=self.dtype,
            device=context.device,
            threads=context.threads,
            ranks=context.ranks,
            parallel=self.parallel,
            shared_gpu=context.shared_gpu,
            timeout=self.timeout,
            options=self.options,
        )
        longest = max(len(entry.prompt) + len(entry.target) for entry in golden.entries)
        launch = Launch(load, str(context.folder), self.case_folder, longest, self.memory_limit, context.progress)
        context.progress("loading")
        server: LaunchedServer = pkgutil.resolve_name(self.launcher)(launch)
        with contextlib.closing(server):
            try:
                server.wait()
                dialect = connect(Connection(server.url, self.timeout), None, self.dialects)
                more = {mark: mark() for mark in self.marks} | {Puppets: _Puppets(server, launch, self.dialects)}
                yield ServerInstance(context, dialect, golden, more, server.ranks)
            except ServerFault as fault:
                cause, log = server.cause_of(fault)
                raise _failed(cause.verdict, cause.reason, log, server.ranks()) from None


@dataclass(frozen=True)
class _Puppets:
    server: LaunchedServer
    launch: Launch
    dialects: tuple[str, ...]

    @contextlib.contextmanager
    def start(self) -> Iterator[Dialect]:
        (folder := Path(self.launch.folder) / "puppet").mkdir()
        path, options = self.server.write_puppet(folder), self.server.puppet_options()
        load = replace(self.launch.load, path=str(path), mmproj="", ranks=1, parallel=None, options=options)
        kind: Any = type(self.server)
        with contextlib.closing(kind(replace(self.launch, load=load, folder=str(folder), memory_limit=None))) as server:
            server.wait()
            yield connect(Connection(server.url, load.timeout), None, self.dialects)


def _failed(verdict: Verdict, reason: Phrase, log: str = "", ranks: Sequence[RankState] = ()) -> InstanceFailed:
    cause = SkipCause.MACHINE if verdict is Verdict.SKIP else None
    finding = Finding("", verdict, reason, kind=FaultKind.EXCEPTION, skip_cause=cause)
    return InstanceFailed(Observed(findings=[finding], log=log, ranks=ranks))
