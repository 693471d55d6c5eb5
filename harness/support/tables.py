"""The base of every table in a case file or a matrix file."""

import json
from dataclasses import fields
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue, TypeAdapter, ValidationError, model_validator

from harness.support.messages import SETTING
from harness.support.spelling import nearest


def not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank")
    return text


Text = Annotated[str, AfterValidator(not_blank)]
Table = dict[str, JsonValue]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {nearest(key, list(cls.model_fields))}")
        return values


def explain_invalid(error: ValidationError, *, flags: bool = False) -> str:
    """The first problem, with its place. With `flags`, a key that a flag has set goes by that flag."""
    first = error.errors()[0]
    keys = [part for part in first["loc"] if isinstance(part, str) and "[" not in part]
    where = SETTING[keys[-1]].flag if flags and keys and keys[-1] in SETTING else ".".join(keys)
    message = "it is missing" if first["type"] == "missing" else str(first.get("ctx", {}).get("error", first["msg"]))
    return (f"{where}: " if where else "") + message + ("" if message[-1] in ".?" else ".")


def check_table(engine: str, name: str, values: Table, options: type) -> None:
    """Holds a table of a variant, such as `load`, to a dataclass of the engine's options. Raises ValueError."""
    known = [each.name for each in fields(options)]
    for key in (key for key in values if key not in known):
        hint = nearest(key, known) if known else f"It takes no `{name}` table."
        raise ValueError(f"{engine} has no {name} option {key!r}. {hint}")
    try:
        TypeAdapter(options).validate_json(json.dumps(values), strict=True)
    except ValidationError as error:
        raise ValueError(f"in `{name}`, {explain_invalid(error)}") from None
