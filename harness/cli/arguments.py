"""Gives commands the options that `harness.case.options` declares, and has the arguments that several share."""

from collections.abc import Callable, Collection
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from harness.case.options import Options
from harness.support.messages import flag_of

F = TypeVar("F", bound=Callable[..., Any])

Cases = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CASE]...", help="A name in ./cases, a case file, or a shipped case. Default: ./cases."),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show a line for each probe.")]
Wheels = Annotated[Path | None, typer.Option(metavar="DIR", help="Install from this folder, and from no index.")]
Against = Annotated[Path | None, typer.Option(metavar="OLD", help="Lead with what changed since this report.")]


def takes(kind: type[Options], *, only: Collection[str] = (), without: Collection[str] = ()) -> Callable[[F], F]:
    """Adds options to the signature that typer reads. The command gets them in its `**given`."""

    def decorate(command: F) -> F:
        parameters = [x for x in signature(command).parameters.values() if x.kind is not x.VAR_KEYWORD]
        for name, default, how in kind.declared():
            if name in without or (only and name not in only):
                continue
            values: Any = list[how.parse] if how.repeated else how.parse  # type: ignore[name-defined]
            flag = typer.Option(flag_of(name), metavar=how.metavar, help=how.help)
            annotation = Annotated[values | None, flag]
            default = None if default == () else default
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
        command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {x.name: x.annotation for x in parameters}
        return command

    return decorate
