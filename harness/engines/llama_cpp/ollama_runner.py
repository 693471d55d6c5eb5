"""Keeps our requests from making Ollama reload or evict a model.

Ollama has one runner process for each weights file. A request reuses it only if the adapters, the projectors and the
runner options are equal. An option that a request leaves out takes the Modelfile's value or the server's default, and
not the runner's. /api/ps shows the runner's context, and none of its other options.
"""

import re
from collections.abc import Mapping
from typing import Any

from harness.instances.server.connection import Connection, Refused
from harness.instances.server.dialect import would_reload
from harness.instances.server.replies import as_count, as_string
from harness.support.spelling import quoted, some_of

_OTHER_RUNNER_OPTIONS = ("num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")
# Before this release, /api/ps shows the context cut to the model's length, and the scheduler compares the uncut one.
_COMPARES_THE_SHOWN_CONTEXT = (0, 30)
_FIRST_PINNED_YEAR = 2200  # a negative keep_alive expires after Go's longest duration, which is 292 years
# A small model's runner is handed out in about 0.1 s. Loading a model of a few gigabytes takes longer than this.
_RELOAD_SECONDS = 3


class RunnerGuard:
    """Chooses the fields with which a request reuses the loaded runner. Raises `ServerFault` where there are none."""

    def __init__(self, connection: Connection, model: str, shown: Mapping[str, Any], version: str) -> None:
        """`shown` is the model's answer from /api/show."""
        self._connection, self._model, self._shown = connection, model, shown
        self._release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self._runner: tuple[str, int | None] | None = None  # its manifest's digest and its context, once it is loaded
        self.num_ctx: int | None = None  # what requests must send, where the model's own options may give another
        if loaded := self._loaded():
            self._join(loaded)

    @property
    def is_loaded(self) -> bool:
        return self._runner is not None

    @property
    def context(self) -> int | None:
        return self._runner[1] if self._runner else None

    @property
    def overridden_context(self) -> int | None:
        """The Modelfile's context, where a client has loaded the runner with another."""
        own = _own_context(self._shown)
        return own if own and self.num_ctx and not self._is_shown_as(own, self.context) else None

    @property
    def may_be_a_clients_context(self) -> bool:
        """Without one in the Modelfile, it is the server's default or a client's. Ollama does not say which."""
        return bool(self.num_ctx and not _own_context(self._shown))

    def before_request(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Reads /api/ps again, and returns the fields and the options to add to the request."""
        loaded = self._loaded()
        if loaded and not self._runner:
            self._join(loaded)
        if not self._runner:
            return {}, {}
        if not (entry := next((x for x in loaded if _identity(x) == self._runner), None)):
            raise would_reload(
                f"has unloaded {quoted(self._model)}, or loaded it with another context, during the check. "
                "Going on would load it again"
            )
        # A runner keeps its keep_alive when a request has none. The pin is sent in case of a reload that we cannot see.
        is_pinned = int(as_string(entry["expires_at"])[:4]) >= _FIRST_PINNED_YEAR
        return {"keep_alive": -1} if is_pinned else {}, {"num_ctx": self.num_ctx} if self.num_ctx else {}

    def after_request(self, reply: Mapping[str, Any]) -> None:
        """Remembers the runner that the first request loaded, and stops after a later request that loaded one."""
        if self._runner:
            if (seconds := reply.get("load_duration", 0) / 1e9) > _RELOAD_SECONDS:
                raise would_reload(
                    f"took {seconds:.0f} s to get {quoted(self._model)} ready although it was loaded, so it has "
                    "probably reloaded it: a client may use options that /api/ps does not show, such as num_batch"
                )
            return
        digest = self._digests().get(_short(self._model))
        if not (entry := next((x for x in self._loaded() if x["digest"] == digest), None)):
            raise would_reload(f"does not keep {quoted(self._model)} loaded, so each request would load it again")
        self._runner = _identity(entry)

    def _join(self, loaded: list[Mapping[str, Any]]) -> None:
        """Finds the runner that serves the model, and the context that it was asked for."""
        digests = self._digests()
        for entry in loaded:
            if entry["digest"] == digests.get(_short(self._model)):
                shown = self._shown
            elif entry["digest"] == digests.get(_short(entry["name"])):
                shown = self._show(entry["name"])
                if not _share_a_runner(shown, self._shown):
                    continue
            else:
                continue  # it has been removed or created again since, so its files are not known
            asked = self._asked_context(entry, _own_context(shown))
            self._runner, self.num_ctx = _identity(entry), None if asked == _own_context(self._shown) else asked
            return
        names = [
            ("an earlier version of " if _short(x["name"]) == _short(self._model) else "") + quoted(x["name"][:80])
            for x in loaded
        ]
        raise would_reload(
            f"has {some_of(names)} loaded, which loading {quoted(self._model)} could evict",
            "Unload what is not in use with `ollama stop`",
        )

    def _asked_context(self, entry: Mapping[str, Any], in_modelfile: int | None) -> int:
        context = as_count(entry.get("context_length"))
        if in_modelfile and self._is_shown_as(in_modelfile, context):
            return in_modelfile
        if context and (context != self._longest or self._release >= _COMPARES_THE_SHOWN_CONTEXT):
            return context
        raise would_reload(
            f"has {quoted(entry['name'][:80])} loaded, and does not show the num_ctx that it was loaded with. "
            "A request with another one would reload it",
            "Unload it with `ollama stop` if it is not in use",
        )

    def _is_shown_as(self, num_ctx: int, context: int | None) -> bool:
        return context in (num_ctx, min(num_ctx, self._longest or num_ctx))

    @property
    def _longest(self) -> int | None:
        keys = self._shown["model_info"]
        return as_count(keys.get(f"{keys.get('general.architecture')}.context_length"))

    def _loaded(self) -> list[Mapping[str, Any]]:
        return self._models("/api/ps")

    def _show(self, name: str) -> Mapping[str, Any]:
        try:
            return dict(self._connection.post("/api/show", {"model": name}))
        except Refused:
            return {}

    def _digests(self) -> dict[str, str]:
        return {_short(x["name"]): as_string(x["digest"]) for x in self._models("/api/tags")}

    def _models(self, path: str) -> list[Mapping[str, Any]]:
        try:
            return list(self._connection.get(path)["models"] or [])
        except Refused as refusal:
            raise would_reload(f"does not show what it has loaded, so a request could evict it: {refusal}") from None


def parameters_of(shown: Mapping[str, Any]) -> dict[str, str]:
    """The Modelfile's parameters that are numbers or switches."""
    return dict(re.findall(r"^(\w+) +(-?[\d.]+(?:e[+-]\d+)?|true|false)$", shown.get("parameters", ""), re.M))


def _own_context(shown: Mapping[str, Any]) -> int | None:
    return int(float(parameters_of(shown).get("num_ctx", 0))) or None


def _share_a_runner(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    files = [re.findall(r"^(?:FROM|ADAPTER|DRAFT) .*", x.get("modelfile", ""), re.M) for x in (first, second)]
    options = [[parameters_of(x).get(name) for name in _OTHER_RUNNER_OPTIONS] for x in (first, second)]
    return any("sha256" in line for line in files[0]) and files[0] == files[1] and options[0] == options[1]


def _identity(entry: Mapping[str, Any]) -> tuple[str, int | None]:
    return as_string(entry["digest"]), as_count(entry.get("context_length"))


def _short(name: str) -> str:
    return as_string(name).lower().removesuffix(":latest")
