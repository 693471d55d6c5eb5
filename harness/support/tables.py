"""The base of every table in a case file or a matrix file."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue, ValidationError, model_validator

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


def explain_invalid(error: ValidationError) -> str:
    first = error.errors()[0]
    where = ".".join(str(part) for part in first["loc"] if isinstance(part, str) and "[" not in part)
    message = "it is missing" if first["type"] == "missing" else first["msg"].removeprefix("Value error, ")
    return (f"{where}: " if where else "") + message + ("" if message[-1] in ".?" else ".")
