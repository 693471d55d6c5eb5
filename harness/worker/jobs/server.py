"""Puts the probes to a server: one that is running, or one that rank 0 starts for all of a cell's ranks."""

import contextlib
import os
import pkgutil
from pathlib import Path

from harness.protocol import Load, Unsupported
from harness.server.connection import KEY_VARIABLE, Connection, ServerFault
from harness.server.dialect import connect, making_sense
from harness.server.launching import Launch, LaunchedServer
from harness.server.questions import Questions
from harness.trace.answers import Transcript
from harness.trace.golden import Golden, load_golden
from harness.wire.jobs import Asked, AskServer
from harness.wire.messages import Context


def run(context: Context, job: AskServer) -> Asked:
    golden = load_golden(Path(job.loading.golden))
    if job.url:
        try:
            return Asked(_ask(Connection(job.url, job.timeout, os.environ.get(KEY_VARIABLE, "")), golden, job, context))
        except ServerFault as fault:
            return Asked(None, fault.verdict, f"the server at {job.url} {fault.reason}")
    if (
        context.gather("place", int(os.environ["LOCAL_RANK"])) != list(range(context.ranks))
        and context.device == "cuda"
    ):
        raise Unsupported("the harness starts a server on one host, with a GPU for each rank")
    try:
        return _launched(golden, job, context) if context.rank == 0 else Asked(None)
    finally:
        context.gather("done", True)  # the other ranks keep their cores and GPUs for the server


def _launched(golden: Golden, job: AskServer, context: Context) -> Asked:
    load = Load(
        path=job.loading.path,
        task=golden.facts.task,
        dtype=job.loading.dtype,
        device=context.device,
        threads=context.threads,
        ranks=context.ranks,
        shared_gpu=context.shared_gpu,
        timeout=job.timeout,
        options=job.loading.options,
    )
    longest = max(len(entry.prompt) + len(entry.target) for entry in golden.entries)
    launch = Launch(load, str(context.folder), longest, job.memory_limit, context.progress)
    context.progress("loading")
    server: LaunchedServer = pkgutil.resolve_name(job.launcher)(launch)
    with contextlib.closing(server):
        try:
            server.wait()
            return Asked(_ask(Connection(server.url, job.timeout), golden, job, context), ranks=server.ranks())
        except ServerFault as fault:
            cause, log = server.cause_of(fault)
            return Asked(None, cause.verdict, cause.reason, log, server.ranks())


def _ask(connection: Connection, golden: Golden, job: AskServer, context: Context) -> Transcript:
    dialect = connect(connection, job.model, job.dialects)
    with making_sense():
        return Questions(dialect, golden, context.progress).ask()
