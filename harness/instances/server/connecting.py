"""Finds the model that a server is to be asked for, and the server's dialect."""

import contextlib
import pkgutil
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from harness.core.finding import Verdict
from harness.instances.server.connection import API, Connection, InternalError, Refused, ServerFault
from harness.instances.server.dialect import Dialect, making_sense
from harness.instances.server.replies import as_string
from harness.support.messages import SETTING, Message
from harness.support.spelling import quoted, some_of

Listed = Mapping[str, Any]  # a model's entry in /v1/models


def connect(
    connection: Connection, model: str | None, dialects: Sequence[str], *, allow_reload: bool = False
) -> Dialect:
    """Finds the server's dialect among `dialects`, which names classes as module:Class.

    Raises `ServerFault`. Without `allow_reload`, it does so before any request that could reload or evict a model.
    """
    kinds: list[type[Dialect]] = list(map(pkgutil.resolve_name, dialects))
    with making_sense():
        models = _listed(connection, model)
        adapters = (
            [x for kind in kinds for x in kind.unlisted_adapters(connection, models[0])] if len(models) == 1 else []
        )
        listed = _find_model(models, adapters, model)
        for kind in kinds:
            with contextlib.suppress(Refused, InternalError):
                dialect = kind(connection, listed, allow_reload=allow_reload)
                break
        else:
            dialect = Dialect(connection, listed, allow_reload=allow_reload)
        dialect.models = [*models, *adapters]
        dialect.settle()
        return dialect


def _models(connection: Connection) -> Any:
    """A base URL such as /v1/openai has OpenAI's routes right below it. This leaves the connection set to its kind."""
    has_a_version = re.search(r"/v\d", path := urlsplit(connection.root).path)
    errors: list[Exception] = []
    for api in ("", API) if has_a_version else (API, "") if path else (API,):
        connection.api = api
        try:
            return connection.get("/v1/models")["data"]
        except (Refused, ServerFault) as error:
            errors.append(error)
    connection.api = "" if has_a_version else API
    raise errors[0]


def _listed(connection: Connection, model: str | None) -> list[Listed]:
    try:
        return list({as_string(each["id"]): each for each in _models(connection) or []}.values())
    except Refused as refusal:
        if model:
            return [{"id": model}]
        problem = Message(f"lists no models: {refusal}. Check the URL, or give ", SETTING["served_model"])
        raise ServerFault(Verdict.SKIP, problem) from None


def _find_model(models: Sequence[Listed], adapters: Sequence[Listed], model: str | None) -> Listed:
    served = some_of([quoted(each["id"][:80]) for each in (*models, *adapters)], most=8)
    if model is None and len(models) != 1:
        several = Message("serves several models. Choose with ", SETTING["served_model"], f": {served}")
        raise ServerFault(Verdict.SKIP, several if models else "serves no model")
    for each in (*models, *adapters):
        name = each["id"]
        if model in (
            None,
            name,
            name.removesuffix(":latest"),
            f"{each.get('parent')}:{name}",
            *(each.get("aliases") or ()),
        ):
            return dict(each)
    raise ServerFault(Verdict.SKIP, f"does not serve {quoted(model or '')}. It serves {served or 'no model'}")
