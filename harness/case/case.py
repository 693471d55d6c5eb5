"""A case as the runner takes it: checked, with its prompts read and its paths resolved."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness import registry
from harness.case import images, prompts
from harness.case.hub_names import hub_name, is_on_hub
from harness.case.reading import read_text, read_toml
from harness.case.schema import CaseFile, Limits, ReferenceTable, Variant
from harness.core.inputs import Inputs
from harness.engine import Engine
from harness.support.errors import HarnessError
from harness.support.messages import Phrase, render
from harness.support.spelling import nearest
from harness.support.tables import explain_invalid

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the cases inside the package; a checkout has them beside it.
_IN_WHEEL = _PACKAGE / "shipped" / "cases"
SHIPPED = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent / "cases"


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    reference: ReferenceTable
    local: bool  # whether `reference.model` is a folder, by its full path, and not a hub id
    named: dict[str, str | None]  # `model` and `revision` as they were written, to tell whose a golden is
    inputs: Inputs
    variants: dict[str, Variant]
    folder: Path  # what its paths and its `module:Class` backends are relative to
    command: tuple[str, ...]  # the arguments of `harness` that run it again
    has_file: bool = True
    static: bool = False  # only its files are examined, and no model is run
    packaged: bool = False  # found by name among the shipped cases, whose folder is not the user's

    @property
    def title(self) -> str:
        """Its name for people. `check` names a case for its folder, which in the hub's cache is a commit's hash."""
        cached = re.search(r"/models--(?:[^/]*--)?([^/]+)/snapshots/(\w+)$", self.reference.model or "")
        return cached[1] if cached and cached[2] == self.name else self.name

    @property
    def import_paths(self) -> tuple[str, ...]:
        """The folders in which a user's backend is looked for."""
        return str(self.folder), str(Path.cwd())

    def worded(self, phrase: Phrase, *, tags: bool = True) -> str:
        """A message as this case's user reads it: with flags where the case was made of flags, and otherwise keys."""
        return render(phrase, flags=self.command[0] != "run", tags=tags)


def find_cases(names: list[str]) -> list[Case]:
    if not names and not (names := [str(path) for path in sorted(Path("cases").glob("*.toml"))]):
        raise HarnessError(
            f"There are no cases in ./cases. Name a file, or a shipped case: {', '.join(_stems(SHIPPED))}."
        )
    named = (*_stems(Path("cases")), *_stems(SHIPPED))
    inside = {name: sorted(map(str, Path(name).glob("*.toml"))) for name in names if name not in named}
    cases = [find_case(each) for name in dict.fromkeys(names) for each in inside.get(name) or [name]]
    for name in {case.name for case in cases}:
        if sum(case.name == name for case in cases) > 1:
            raise HarnessError(f"Two cases are called {name!r}, and a report could not tell them apart. Rename one.")
    return cases


def find_case(name: str) -> Case:
    if name.lower().endswith(".toml"):
        return load_case(Path(name))
    for folder in (Path("cases"), SHIPPED):
        if name in _stems(folder):
            return load_case(folder / f"{name}.toml", called=name, packaged=folder == SHIPPED)
    known = sorted({*_stems(Path("cases")), *_stems(SHIPPED)})
    hint = f"For a model with no case file, run: harness check {name}" if "/" in name else nearest(name, known)
    raise HarnessError(f"There is no case {name!r}. {hint}")


def names_a_model(name: str) -> bool:
    """For commands that take a case or a model: a case's name comes first."""
    is_case = name.lower().endswith(".toml") or name in (*_stems(Path("cases")), *_stems(SHIPPED))
    return not is_case and ("/" in name or Path(name).is_dir())


def load_case(path: Path, *, called: str | None = None, packaged: bool = False) -> Case:
    values = read_toml(path)
    folder = path.resolve().parent
    called = called or (path.stem if folder == Path("cases").resolve() else str(path))
    return build_case(values, name=path.stem, folder=folder, source=path, command=("run", called), packaged=packaged)


def build_case(values: dict[str, Any], *, name: str, folder: Path, source: object, **fields: Any) -> Case:
    try:
        file = CaseFile.model_validate(values)
    except ValidationError as error:
        problem = explain_invalid(error, flags=(is_of_flags := fields["command"][0] != "run"))
        raise HarnessError(problem if is_of_flags else f"{source}: {problem}") from error
    reference, local = _by_its_hub_id(file.reference, folder), False
    if named := reference.model:
        model = folder / Path(named).expanduser()
        # A golden and converted folders are enough, so a case that has them may lack its reference.
        spare = fields.get("has_file", True) and all(variant.path or variant.url for variant in file.variants.values())
        if local := model.is_dir():
            reference = reference.model_copy(update={"model": str(model.resolve())})
        elif not spare and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", named):
            raise HarnessError(f"{source}: there is no folder {model}, and {named!r} is not a hub id.")
    if reference.tokenizer and (tokenizer := folder / Path(reference.tokenizer).expanduser()).is_dir():
        reference = reference.model_copy(update={"tokenizer": str(tokenizer.resolve())})
    inputs = file.inputs
    audio = [path for name in inputs.audio for path in prompts.audio_files(folder / name)]
    texts, rows = inputs.prompts or list(prompts.BUILT_IN), []
    if inputs.file and inputs.file.lower().endswith(prompts.AUDIO):
        audio = [folder / inputs.file]
    elif inputs.file:
        rows = prompts.read_rows(folder / inputs.file)
        texts = [row.prompt for row in rows]
    image_prompts, texts, rows = images.apart_from_texts(texts, rows, (folder / (inputs.file or "prompts")).parent)
    image_prompts += images.asked_about([folder / Path(name).expanduser() for name in inputs.images])
    for path in audio:
        if not path.is_file():
            raise HarnessError(f"{source}: there is no audio file {path}.")
    text = read_text(folder / inputs.text).removesuffix("\n") if inputs.text else ""
    if inputs.text and not text.strip():
        raise HarnessError(f"{source}: {inputs.text} has no text.")
    prompts.check_size(texts, inputs.file or source)
    return Case(
        name=name,
        reference=reference,
        local=local,
        named={"model": named and os.path.normpath(named), "revision": reference.revision},
        inputs=Inputs(
            prompts=texts,
            own_prompts=tuple(texts) != prompts.BUILT_IN,
            expected=[row.expected for row in rows],
            audio=audio,
            image_prompts=image_prompts,
            text=text,
            source_language=inputs.source_language,
            target_language=inputs.target_language,
            max_new_tokens=inputs.max_new_tokens,
            long_cap=inputs.long_cap,
            reaches_cap="long_cap" in inputs.model_fields_set,
        ),
        variants={key: _resolved(variant, file.limits, folder) for key, variant in file.variants.items()},
        folder=folder,
        **fields,
    )


def _by_its_hub_id(reference: ReferenceTable, folder: Path) -> ReferenceTable:
    """A model may be named by its page's address, and with `@revision`."""
    name = hub_name(reference.model or "")
    if not name or name.file or name.tag or not is_on_hub(reference.model or "", folder):
        return reference
    if name.revision and reference.revision not in (None, name.revision):
        raise HarnessError(f"{reference.model} names one revision, and {reference.revision} is another. Give one.")
    return reference.model_copy(update={"model": name.repository, "revision": name.revision or reference.revision})


def with_a_file_of(engine: Engine, variant: Variant) -> Variant:
    """A server's variant takes the engine of its `path`, which only then can check its `load`."""
    if not variant.url:
        return variant
    try:
        engine.check_options(variant)
    except ValueError as error:
        raise HarnessError(f"The variant that serves {variant.path}: {error}.") from error
    return variant.model_copy(update={"backend": engine.name})


def _resolved(variant: Variant, limits: Limits, folder: Path) -> Variant:
    update: dict[str, Any] = {"limits": limits.model_copy(update=variant.limits.model_dump(exclude_none=True))}
    if variant.path and not is_on_hub(variant.path, folder):
        path = folder / Path(variant.path).expanduser()
        # In the hub's cache a file is a link to a blob, which has neither its name nor its neighbours.
        update["path"] = str(path.parent.resolve() / path.name if path.is_file() else path.resolve())
        if variant.url and path.exists():
            if not (owner := registry.owner_of(path)):
                raise HarnessError(f"{path} is no model's file or folder. Name the weights that the server was given.")
            variant = with_a_file_of(owner, variant)
    if variant.mmproj:
        update["mmproj"] = os.path.abspath(folder / Path(variant.mmproj).expanduser())  # noqa: PTH100
    if variant.build:
        update["build"] = str((folder / Path(variant.build).expanduser()).resolve())
    if variant.python:
        # Not resolved: a virtual environment's python is a link, and is itself only by that name.
        update["python"] = str(folder / Path(variant.python).expanduser())
    return variant.model_copy(update=update)


def _stems(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))
