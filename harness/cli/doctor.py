"""`harness doctor`: tries each thing that a run depends on."""

from collections.abc import Iterator

from rich.text import Text

from harness import registry
from harness.cluster import launchers
from harness.cluster.pool import Pool
from harness.cluster.task import Task
from harness.cluster.transport import World
from harness.engine import Check, Engine, EngineOptions
from harness.report.terminal import show_table
from harness.runner.environments import WITHOUT_TORCH, base_environment
from harness.runner.options import DEFAULT_TIMEOUT
from harness.runner.plan import free_disk
from harness.support import cache
from harness.support.errors import PASSED, WRONG_CALL, HarnessError
from harness.support.spelling import size
from harness.wire.jobs import TryBackend

_STYLES = {"ok": "green", "absent": "yellow", "broken": "bold red"}


def examine(world: World | None) -> int:
    with Pool(world=world) as pool:
        checks = [*_hosts(pool), *(pool.wait(_library(pool, x)) for x in registry.engines().values())]
    checks += [_mpi(world), *(check for engine in registry.engines().values() for check in engine.sharding.checks())]
    show_table(("", "", ""), [(x.subject, Text(x.state, _STYLES[x.state]), x.detail) for x in checks])
    return WRONG_CALL if any(check.state == "broken" for check in checks) else PASSED


def _hosts(pool: Pool) -> Iterator[Check]:
    for host in pool.cluster.hosts:
        yield Check("host", "ok", f"{host.name}: {len(host.cpus)} cores, {size(host.memory)} free")
        for gpu in host.gpus:
            yield Check("GPU", "ok", f"{gpu.name}, {size(gpu.memory)} free")
    if not pool.cluster.gpus:
        yield Check("GPU", "absent", "none found. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    yield Check("cache", "ok", f"{cache.root()}, {size(free_disk())} free")


async def _library(pool: Pool, engine: Engine) -> Check:
    name, installation = engine.name, engine.installation
    if lacking := installation.lacks(EngineOptions()):
        return Check(name, "absent", lacking)
    try:
        environment = installation.environment(EngineOptions(), base_environment())
    except HarnessError as error:
        return Check(name, "broken", str(error))
    if engine.launcher:
        return Check(name, "ok", f"{environment.versions.get(installation.package)} is installed. It was not started.")
    task = Task(
        job=TryBackend(backend=registry.backend_name(engine)),
        label=name,
        environment=environment,
        preload=WITHOUT_TORCH,
        timeout=DEFAULT_TIMEOUT,
        device="cuda" if pool.cluster.gpus else "cpu",
    )
    async with pool.run(task) as outcome:
        if outcome.failure:
            packages = " ".join(installation.packages)
            return Check(name, "broken", f"{outcome.failure.reason}. Run: pip install --force-reinstall {packages}")
        found = {k: v for k, v in environment.versions.items() if k == installation.package} | outcome.versions
        versions = ", ".join(f"{package} {version}" for package, version in found.items())
        if lacking := outcome.values[0]:
            state = "broken" if engine.name in registry.REQUIRED else "ok"
            return Check(name, state, f"{versions}: {lacking}. Install its CUDA build, or use --device cpu.")
        return Check(name, "ok", versions)


def _mpi(world: World | None) -> Check:
    if world:
        return Check("MPI", "ok", f"this job's {len(world.resources)} ranks see each other")
    try:
        mpirun = launchers.find_mpirun()
    except HarnessError as error:
        return Check("MPI", "absent", str(error))
    try:
        with Pool(2):
            return Check("MPI", "ok", f"{mpirun.path} starts 2 ranks that see each other")
    except HarnessError as error:
        return Check("MPI", "broken", f"{mpirun.path}: {error}")
