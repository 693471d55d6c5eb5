"""Prompts, names and logs are data: none of their characters may steer a terminal."""

import json
import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """For names and reasons, none of which may start a line of its own."""
    return re.sub("[\n\u2028\u2029]", lambda match: match[0].encode("unicode_escape").decode(), printable(text))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
