"""`harness doctor`: tries each thing that a run depends on."""

from collections.abc import Iterator

from rich.text import Text

from harness import registry
from harness.backends.lookup import try_backend
from harness.case.options import DEFAULT_TIMEOUT
from harness.cluster import launchers
from harness.cluster.pool import Pool
from harness.cluster.task import Task
from harness.cluster.transport import World
from harness.engine import Diagnostic, Engine, EngineOptions
from harness.report.terminal import show_table
from harness.sources.environments import WITHOUT_TORCH, base_environment
from harness.support import cache
from harness.support.disk import free_disk
from harness.support.errors import PASSED, USAGE_ERROR, HarnessError
from harness.support.spelling import size

_STYLES = {"ok": "green", "absent": "yellow", "broken": "bold red"}


def examine(world: World | None) -> int:
    with Pool(world=world) as pool:
        checks = [*_hosts(pool), *(pool.wait(_library(pool, x)) for x in registry.engines().values())]
    checks += [
        _mpi(world),
        *(check for engine in registry.engines().values() for check in engine.sharding.diagnostics()),
    ]
    show_table(("", "", ""), [(x.subject, Text(x.state, _STYLES[x.state]), x.detail) for x in checks])
    return USAGE_ERROR if any(check.state == "broken" for check in checks) else PASSED


def _hosts(pool: Pool) -> Iterator[Diagnostic]:
    for host in pool.cluster.hosts:
        yield Diagnostic("host", "ok", f"{host.name}: {len(host.cpus)} cores, {size(host.memory)} free")
        for gpu in host.gpus:
            yield Diagnostic("GPU", "ok", f"{gpu.name}, {size(gpu.memory)} free")
    if not pool.cluster.gpus:
        yield Diagnostic("GPU", "absent", "none found. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    yield Diagnostic("cache", "ok", f"{cache.root()}, {size(free_disk())} free")


async def _library(pool: Pool, engine: Engine) -> Diagnostic:
    name, installation = engine.name, engine.installation
    if lacking := installation.lacks(EngineOptions()):
        return Diagnostic(name, "absent", lacking)
    try:
        environment = installation.environment(EngineOptions(), base_environment())
    except HarnessError as error:
        return Diagnostic(name, "broken", str(error))
    if not engine.backend:
        return Diagnostic(
            name, "ok", f"{environment.versions.get(installation.package)} is installed. It was not started."
        )
    task = Task(
        job=try_backend(registry.backend_name(engine)),
        label=name,
        environment=environment,
        preload=WITHOUT_TORCH,
        timeout=DEFAULT_TIMEOUT,
        device="cuda" if pool.cluster.gpus else "cpu",
    )
    async with pool.run(task) as outcome:
        if outcome.failure:
            packages = " ".join(installation.packages)
            return Diagnostic(
                name, "broken", f"{outcome.failure.reason}. Run: pip install --force-reinstall {packages}"
            )
        found = {k: v for k, v in environment.versions.items() if k == installation.package} | outcome.versions
        versions = ", ".join(f"{package} {version}" for package, version in found.items())
        if lacking := outcome.values()[0]:
            state = "broken" if engine.name in registry.REQUIRED else "ok"
            return Diagnostic(name, state, f"{versions}: {lacking}. Install its CUDA build, or use --device cpu.")
        return Diagnostic(name, "ok", versions)


def _mpi(world: World | None) -> Diagnostic:
    if world:
        return Diagnostic("MPI", "ok", f"this job's {len(world.resources)} ranks see each other")
    try:
        mpirun = launchers.find_mpirun()
    except HarnessError as error:
        return Diagnostic("MPI", "absent", str(error))
    try:
        with Pool(2):
            return Diagnostic("MPI", "ok", f"{mpirun.path} starts 2 ranks that see each other")
    except HarnessError as error:
        return Diagnostic("MPI", "broken", f"{mpirun.path}: {error}")
