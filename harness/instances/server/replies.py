"""Reads an answer of OpenAI's API as its clients do, whole or from a stream's events."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.core.finding import Verdict
from harness.instances.server.answers import UNREADABLE, Call, Reply
from harness.instances.server.connection import BrokenCharacter, Connection
from harness.support.spelling import quoted

OF_REASONING = ("reasoning", "reasoning_content")  # servers have used both names, and some send both
_CLEARLY_BEHIND = 0.1  # nats: a list and a choice are made of the same numbers
_SHOWN = 100  # characters


def reply_of(events: Sequence[Any], connection: Connection) -> Reply:
    if any(UNREADABLE in str(event.get("error")) for event in events):
        raise BrokenCharacter(Verdict.CRASH, "breaks off a stream at a broken character")
    choices = [choice for event in events if not event.get("error") for choice in _choices(event, events)]
    parts = [choice.get("delta") or choice.get("message") or {"content": choice.get("text")} for choice in choices]
    chunks = [as_string(part["content"]) for part in parts if part.get("content")]
    reasoning = (as_string(next(filter(None, map(part.get, OF_REASONING)), "")) for part in parts)
    usage = next(filter(None, map(usage_in, reversed(events))), {})
    content = connection.joined(chunks)
    rows = [row for choice in choices for row in (choice.get("logprobs") or {}).get("content") or ()]
    return Reply(
        content=content,
        reasoning=connection.joined(reasoning),
        calls=list(_calls(parts, connection)),
        finish=next((str(x["finish_reason"]) for x in reversed(choices) if x.get("finish_reason")), ""),
        flaw=_flaw(events, parts),
        chunks=chunks if content == "".join(chunks) else [],  # otherwise they hold the key
        listed=listed_tokens(rows, connection),
        has_a_forced_end=bool(rows) and _is_forced(rows[-1]),
        generated=as_count(usage.get("completion_tokens")),
        prompt_tokens=as_count(usage.get("prompt_tokens")),
    )


def _choices(event: Mapping[str, Any], events: Sequence[Any]) -> Any:
    """The event with a stream's usage has none."""
    return event["choices"] if len(events) == 1 else event.get("choices") or ()


def _is_forced(row: Mapping[str, Any]) -> bool:
    values = [each["logprob"] for each in row.get("top_logprobs") or () if each.get("logprob") is not None]
    return bool(values) and (row.get("logprob") is None or max(values) > row["logprob"] + _CLEARLY_BEHIND)


def _flaw(events: Sequence[Any], parts: Sequence[Mapping[str, Any]]) -> str:
    for event in (x for x in events if x.get("error")):
        return f"its stream has an error: {quoted(str(event['error'])[:_SHOWN])}"
    pieces = [call for part in parts for call in part.get("tool_calls") or ()]
    if len(events) > 1 and any(call.get("index") is None for call in pieces):
        return "a streamed call has no index, by which clients join its pieces"
    if any(not call.get("id") for call in pieces if (call.get("function") or {}).get("name")):
        return "a call has no id, so no client could send its result"
    return ""


def listed_tokens(rows: Sequence[Mapping[str, Any]], connection: Connection) -> list[tuple[int | None, str]]:
    """A token that is a part of a character gets its text from its bytes, and the one that ends it has it all."""
    tokens, pending = [], b""
    for row in rows:
        pending += bytes(row["bytes"]) if row.get("bytes") else as_string(row["token"]).encode(errors="replace")
        is_whole = (text := pending.decode(errors="ignore")).encode() == pending
        tokens.append((as_count(row.get("id")), text if is_whole else ""))
        pending = b"" if is_whole else pending
    whole = "".join(text for _, text in tokens)
    return tokens if connection.joined([whole]) == whole else []


def _calls(parts: Sequence[Mapping[str, Any]], connection: Connection) -> Iterator[Call]:
    """A stream sends a call in pieces, which its index joins."""
    pieces: dict[Any, list[Mapping[str, Any]]] = {}
    for part in parts:
        for place, call in enumerate(part.get("tool_calls") or ()):
            index = place if len(parts) == 1 or call.get("index") is None else call["index"]
            pieces.setdefault(index, []).append({"id": call.get("id")} | (call.get("function") or {}))
    for functions in pieces.values():
        yield Call(*(connection.joined(x.get(key) or "" for x in functions) for key in ("name", "arguments", "id")))


def usage_in(reply: Mapping[str, Any]) -> Mapping[str, Any]:
    """No prompt is empty, so a gateway that counts none of its tokens does not count."""
    usage: Mapping[str, Any] = reply.get("usage") or {}
    return {} if usage.get("prompt_tokens") == 0 else usage


def as_string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a text is {type(value).__name__}")
    return value


def as_count(value: Any) -> int | None:
    return None if value is None else int(value)
