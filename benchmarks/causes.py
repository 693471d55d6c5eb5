"""Scores the cause that `explain` gives for each planted fault, and follows each piece of tested advice.

python -m benchmarks.causes [--others] [PART ...]      writes its table into docs/figures.md

A third of the faults are set aside, and `--others` leaves those out. Each result is kept in build/causes, so that
parts can run side by side. Delete one to have it made again.
"""

import argparse
import contextlib
import functools
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random

from benchmarks import power_artifacts
from benchmarks.common import hardware, publish, table
from benchmarks.true_causes import GENERATION, IN_GENERATION, SERVER_TRUTHS, TRUTHS, WEIGHTS, Truth, truth_of_an_item
from harness.case.case import Case
from harness.case.options import Settings
from harness.cli.fix import fix_and_check
from harness.cluster.pool import Pool
from harness.core.failures import StepFailed
from harness.explain.explain import explain_thoroughly, to_explain
from harness.fix.trials import with_other_files
from harness.report.model import Attempt, CellResult
from harness.report.text import fault_lines
from harness.runner.run import Run
from harness.support.errors import PASSED, HarnessError
from tests.helpers import artifact_of, made_chat_model, make_case
from tests.planted.artifacts import faults_for, planted_artifact
from tests.planted.catalogue import FAULTS, planted_case
from tests.servers import running

WORK = Path("build/causes").resolve()
SEED = power_artifacts.SEED
# The tests of `explain` have these, so they cannot be set aside.
IN_THE_TESTS = (
    *("logits scaled", "eight output rows shifted", "late positions wrong", "the wrong end token"),
    *("padding attended to", "spoilt by a long request", "threads share a buffer", "the first heads' position bias"),
    *("Whisper's positions shifted", "the pooler's bias dropped", "-fa on -ctk q4_0 -ctv q4_0"),
)
PARTS = ("CTranslate2 and transformers", "GGUF", "ONNX", "Finished files", "llama-server")


@dataclass(frozen=True)
class Planted:
    case: Case
    converted_as: dict | None = None  # the variant that its files were made by
    item: str = ""  # in a finished file, what was changed


@dataclass(frozen=True)
class Trial:
    part: str
    name: str
    # Takes a scratch folder, and a stack for what has to run meanwhile. It gives none where no file has the fault.
    plant: Callable[[Path, contextlib.ExitStack], Planted | None]

    @property
    def file(self) -> Path:
        return WORK / f"{re.sub(r'[^a-z0-9.]+', '-', f'{self.part} {self.name}'.lower())}.json"


@dataclass(frozen=True)
class Result:
    said: list[str]  # nothing where the fault was not caught
    item: str = ""
    followed: bool | None = None  # whether the check passed after tested advice. None without such advice.


def trials(pool: Pool, settings: Settings) -> Iterator[Trial]:
    def through_a_converter(fault, variant, folder, _):
        with contextlib.suppress(StepFailed):
            job = (
                planted_artifact(fault, variant, folder, pool, settings, seed=SEED)
                if variant
                else planted_case(fault, folder, pool, settings, seed=SEED)
            )
            return (case := pool.wait(job)) and Planted(case, variant or {"backend": "ctranslate2"})

    def in_a_finished_file(variant, model, change, seed, folder, _):
        reference = {"architecture": power_artifacts.ARCHITECTURES[model], "seed": SEED}
        _, made = pool.wait(artifact_of(reference, variant, pool, settings))
        item = change(copy := shutil.copytree(made, folder / "copy"), Random(seed))
        served = {"backend": variant["backend"], "dtypes": variant["dtypes"][:1], "path": str(copy)}
        return Planted(make_case(model, {"reference": reference, "variants": {"x": served}}), variant, item)

    def on_a_server(flags, folder, stack):
        model = made_chat_model(pool)
        template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
        (folder / "template").write_text("{{ bos_token }}" + template)
        variant = power_artifacts.gguf("F32", ["float32"])
        _, made = pool.wait(artifact_of({"model": str(model)}, variant, pool, settings))
        line = flags.format(template=folder / "template").split()
        url = stack.enter_context(running.llama_server(made / "model.gguf", *line))
        inputs = {"max_new_tokens": 8, "long_cap": 128}
        values = {"reference": {"model": str(model)}, "inputs": inputs, "variants": {"x": {"url": url}}}
        return Planted(make_case("server", values))

    yield from (Trial(PARTS[0], x.name, functools.partial(through_a_converter, x, None)) for x in FAULTS)
    for part, (variant, carriers, *_) in zip(PARTS[1:3], power_artifacts.ENGINES.values(), strict=True):
        exact = variant | {"dtypes": ["float32"]}
        yield from (Trial(part, x.name, functools.partial(through_a_converter, x, exact)) for x in faults_for(carriers))
    for title, (variant, model, changes) in power_artifacts.FINISHED.items():
        for seed, change in enumerate(changes):
            plant = functools.partial(in_a_finished_file, variant, model, change, seed)
            yield Trial(PARTS[3], f"{title} {seed}", plant)
    yield from (Trial(PARTS[4], flags, functools.partial(on_a_server, flags)) for flags in SERVER_TRUTHS)


def set_aside(every: list[Trial]) -> set[str]:
    """By a fault's name, so that none is seen on another engine."""
    names = sorted({trial.name for trial in every}, key=lambda name: zlib.crc32(name.encode()))
    return set([name for name in names if name not in IN_THE_TESTS][: -(-len(names) // 3)])


def measure(trial: Trial, pool: Pool, settings: Settings) -> Result:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if not (planted := trial.plant(Path(folder), stack)):
            return Result([])
        is_sharded = any(variant.tensor_parallel for variant in planted.case.variants.values())
        settings = replace(settings, ranks=2 if is_sharded else 1, report_dir=Path(folder, "report"))
        run = Run(pool, settings)
        try:
            cells = to_explain(run.run_cases([planted.case]))
        except HarnessError as error:
            return Result([str(error)], planted.item)
        if not cells:
            return Result([])
        explain_thoroughly(run, cell := cells[0])
        followed = follow(cell, planted, Path(folder), pool, settings) if cell.cure and cell.cure.is_tested else None
        return Result([line for line in fault_lines(cell) if line], planted.item, followed)


def follow(cell: CellResult, planted: Planted, folder: Path, pool: Pool, settings: Settings) -> bool:
    """Does what the advice says, and checks the files that it gives."""
    case, path = planted.case, folder / "fixed"
    if cell.cure.attempt is Attempt.FIX:
        fix_and_check(case, case, path, Run(pool, settings))
    else:
        reference = case.reference.model_dump(exclude_defaults=True)
        _, path = pool.wait(artifact_of(reference, planted.converted_as, pool, settings))
    again = with_other_files(case, cell.variant, path=str(path))
    return path.exists() and Run(pool, settings).run_cases([again]).exit_status == PASSED


def truth_of(trial: Trial, result: Result) -> Truth:
    if result.item:
        return truth_of_an_item(result.item.split()[0])
    truth = (TRUTHS | SERVER_TRUTHS)[trial.name]
    return replace(truth, also=f"{truth.also}|{GENERATION}") if trial.name in IN_GENERATION else truth


def wrong_facts(result: Result, truth: Truth) -> list[str]:
    """That a folder differs from a fresh conversion is seen in its bytes, and holds for every fault in one."""
    facts = [x for x in result.said if x.startswith("Cause") and "differs from a fresh conversion" not in x]
    patterns = {fact: truth.also if WEIGHTS in fact else f"{truth.right}|{truth.also}" for fact in facts}
    return [fact for fact, pattern in patterns.items() if not re.search(pattern, fact, re.I)]


def is_right(result: Result, truth: Truth) -> bool:
    """Neither advice nor what was ruled out counts."""
    told = [line for line in result.said if not line.startswith(("To do", "Ruled out", "Tried"))]
    return any(re.search(truth.right, line) for line in told)


def row(title: str, scored: list[tuple[Trial, Result]]) -> list[str | int]:
    right = sum(is_right(result, truth_of(trial, result)) for trial, result in scored)
    wrong = sum(bool(wrong_facts(result, truth_of(trial, result))) for trial, result in scored)
    followed = [result.followed for _, result in scored if result.followed is not None]
    share = f"{right} ({right / max(len(scored), 1):.0%})"
    return [title, len(scored), share, wrong, f"{sum(followed)} of {len(followed)}"]


def report(every: list[Trial], aside: set[str]) -> str:
    stored = [(trial, Result(**json.loads(trial.file.read_text()))) for trial in every if trial.file.exists()]
    caught = [(trial, result) for trial, result in stored if result.said]
    unnamed = []
    for trial, result in caught:
        truth = truth_of(trial, result)
        unnamed += [] if is_right(result, truth) else [f"{result.item or trial.name} ({trial.part})"]
        for fact in wrong_facts(result, truth):
            print("WRONG", trial.part, result.item or trial.name, fact, sep=" | ")
    rows = [row(part, [x for x in caught if x[0].part == part]) for part in PARTS]
    rows += [row("All", caught), row("Of those, set aside", [x for x in caught if x[0].name in aside])]
    header = ["Faults planted in", "Caught", "Rightly named", "With a wrong cause", "Tested advice that worked"]
    return f"{hardware()}\n\n{table(header, rows)}\n\nNot named: {'; '.join(unnamed) or 'none'}."


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART", help="the start of a part's title")
    parser.add_argument("--others", action="store_true")
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, Pool(2) as pool:
        settings = Settings(ranks=1, device="cpu", timeout=120, report_dir=Path(folder))
        aside = set_aside(every := list(trials(pool, settings)))
        every = [trial for trial in every if not (arguments.others and trial.name in aside)]
        for trial in every:
            if trial.part.startswith(tuple(arguments.parts or PARTS)) and not trial.file.exists():
                trial.file.write_text(json.dumps(asdict(measure(trial, pool, settings)), indent=1, ensure_ascii=False))
                print(trial.part, trial.name, sep=" | ", flush=True)
    print(text := report(every, aside))
    if not (arguments.others or arguments.parts):
        publish("figures.md", "causes", text)


if __name__ == "__main__":
    main()
