"""HTTP to one server. It takes no proxy and follows no redirect, so requests and the key go to that URL alone."""

import contextlib
import http.client
import json
import re
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from email.utils import parsedate_to_datetime
from html.entities import html5
from typing import Any
from urllib.parse import urlsplit

from harness.core.finding import Verdict
from harness.instances.server.answers import UNREADABLE
from harness.support.errors import HarnessError
from harness.support.messages import Phrase
from harness.support.urls import KEY_VARIABLE, root_of

API = "/v1"  # how the paths of OpenAI's routes start

_BUSY = (429, 503)
_BAD_GATEWAY, _MOST_BAD_GATEWAYS = (502, 504), 2  # one request is sent again so often. A dead server stays dead.
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # seconds
_INFORMATION_SECONDS = 30  # only inference may take the run's whole timeout
_MOST_BYTES = 64 << 20
_MOST_SHOWN = 200  # characters
_SHORTEST_UNIQUE_KEY = 12  # a shorter one may be a word that the model says
_MOST_BACKSLASHES = 15  # before an escaped character, in JSON that four gateways have each put into a string
_HIDDEN = "(the key)"


class ServerFault(Exception):
    """The server cannot be asked any further. The reason goes on from "the server"."""

    def __init__(self, verdict: Verdict, reason: Phrase) -> None:
        super().__init__(str(reason))
        self.verdict, self.reason = verdict, reason


class InternalError(ServerFault):
    """It answers with a status of 500 or more, or with nonsense on a route of its own, and is still there."""


class Hidden(ServerFault):
    """One of OpenAI's routes wants a key, or answers with a page. A gateway may do so only on those that it lacks."""


class BrokenCharacter(InternalError):
    """It cannot send an output that is not valid UTF-8, which random prompts bring about in sound models too."""


class Refused(Exception):
    """The server does not take this request, and is otherwise well."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Connection:
    def __init__(self, url: str, timeout: float, key: str = "") -> None:
        self.root, self.requests, self._timeout, self._key = root_of(url), 0, timeout, key.strip()
        self.api = API  # what this server has between its root and OpenAI's routes
        if not (self._key.isascii() and self._key.isprintable()):
            raise HarnessError(f"{KEY_VARIABLE} has a character that no key has. Set it again.")
        self._key_in_errors = _spellings(self._key)
        is_unique = len(self._key) >= _SHORTEST_UNIQUE_KEY
        self._key_in_answers = self._key_in_errors if is_unique else _spellings(f"Bearer {self._key}")

    def get(self, path: str) -> Any:
        return self._parsed(self._send("GET", path, None, min(self._timeout, _INFORMATION_SECONDS)), path)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._parsed(self._send("POST", path, json.dumps(body).encode(), self._timeout), path)

    def events(self, path: str, body: dict[str, Any], most: int | None = None) -> list[Any]:
        """The data of each event in a stream. After `most` of them it hangs up, which ends the request."""
        lines = self._send("POST", path, json.dumps(body).encode(), self._timeout, most).splitlines()
        if not (data := [line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")]):
            raise Refused(200, "it does not stream")
        return [self._parsed(each) for each in data if each != b"[DONE]"]

    def lines(self, path: str, body: dict[str, Any]) -> list[Any]:
        """The values in a stream that has one on each line."""
        content = self._send("POST", path, json.dumps(body).encode(), self._timeout)
        return [self._parsed(line) for line in content.splitlines() if line.strip()]

    def joined(self, chunks: Iterable[str]) -> str:
        """The text of a stream's chunks, without the key, which may span several of them."""
        return str(self._without_key("".join(chunks)))

    def _without_key(self, value: Any) -> Any:
        """Hides the key in every string of a parsed answer."""
        if not self._key:
            return value
        if isinstance(value, dict):
            return {self._without_key(name): self._without_key(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._without_key(each) for each in value]
        return self._key_in_answers.sub(_HIDDEN, value) if isinstance(value, str) else value

    def _parsed(self, content: bytes, path: str = API) -> Any:
        try:
            return self._without_key(json.loads(content))
        except (ValueError, RecursionError):
            said = f"answers with something other than JSON: {self._shown(content)}"
            raise (Hidden if path.startswith(API) else InternalError)(Verdict.CRASH, said) from None

    def _send(self, method: str, path: str, body: bytes | None, seconds: float, events: int | None = None) -> bytes:
        deadline, wait = time.monotonic() + seconds, _FIRST_WAIT
        is_openais, bad_gateways = path.startswith(f"{API}/"), 0
        path = self.api + path.removeprefix(API) if is_openais else path
        while True:
            status, headers, content = self._exchange(method, path, body, seconds, events)
            bad_gateways += status in _BAD_GATEWAY
            if status not in _BUSY and not (status in _BAD_GATEWAY and bad_gateways <= _MOST_BAD_GATEWAYS):
                break
            pause = max(wait, _seconds_in(headers.get("Retry-After", "")))
            if time.monotonic() + pause > deadline:
                raise ServerFault(Verdict.SKIP, f"is too busy: it answers {status} for longer than {seconds:g} s")
            time.sleep(pause)
            wait = min(2 * wait, _LONGEST_WAIT)
        said = f"{status} to {path.partition('?')[0]}: {self._shown(content)}"
        if status in (401, 403) and is_openais:
            problem = f"refuses the key in {KEY_VARIABLE}" if self._key else f"wants a key in {KEY_VARIABLE}"
            raise Hidden(Verdict.SKIP, f"{problem} ({status})")
        if 300 <= status < 400 and is_openais:
            where = self._shown(headers.get("Location", "").encode())
            raise ServerFault(
                Verdict.SKIP, f"redirects to {where}, which is not followed. Name that URL if you trust it"
            )
        if status >= 500 and status != 501:
            kind = BrokenCharacter if UNREADABLE in content.decode(errors="replace") else InternalError
            raise kind(Verdict.CRASH, f"answers {said}")
        if status >= 300:
            raise Refused(status, f"it answers {said}")
        return content

    def _exchange(
        self, method: str, path: str, body: bytes | None, seconds: float, events: int | None
    ) -> tuple[int, http.client.HTTPMessage, bytes]:
        url, started = urlsplit(self.root), time.monotonic()
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json", "User-Agent": "model-harness"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self.requests += 1
        with contextlib.ExitStack() as stack:
            link = stack.enter_context(contextlib.closing(kind(url.netloc, timeout=seconds)))
            try:
                link.connect()
            except OSError as error:
                raise ServerFault(Verdict.CRASH, f"cannot be reached: {error.strerror or error}") from None
            # The socket's own timeout starts anew with each byte, so a trickle would never end.
            timer = threading.Timer(seconds, _shut, [link.sock])
            timer.start()
            stack.callback(timer.cancel)
            try:
                link.request(method, url.path + path, body, headers)
                response, problem = link.getresponse(), ""
                content = _first_events(response, events) if events else response.read(_MOST_BYTES)
            except (OSError, http.client.HTTPException) as error:
                problem = self._shown(repr(error).encode())
        if time.monotonic() - started >= seconds:
            raise ServerFault(Verdict.HANG, f"gives no answer to {path.partition('?')[0]} within {seconds:g} s")
        if problem:
            raise ServerFault(Verdict.CRASH, f"breaks off its answer to {path.partition('?')[0]}: {problem}")
        return response.status, response.headers, content

    def _shown(self, content: bytes) -> str:
        text = content.decode(errors="replace").replace("\0", "")  # UTF-16 has one beside each character of a key
        text = self._key_in_errors.sub(_HIDDEN, text) if self._key else text
        return " ".join(text.split())[:_MOST_SHOWN] or "nothing"


def _first_events(response: http.client.HTTPResponse, count: int) -> bytes:
    content = bytearray()
    while count and len(content) < _MOST_BYTES and (line := response.readline(_MOST_BYTES)):
        content += line
        count -= line.startswith(b"data:")
    return bytes(content)


def _seconds_in(retry_after: str) -> float:
    """That header has a number of seconds, or a date."""
    with contextlib.suppress(ValueError):
        return (
            int(retry_after)
            if retry_after.isdecimal()
            else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    return 0


def _spellings(text: str) -> re.Pattern[str]:
    """Matches an ASCII text in which any character may be escaped, as JSON, Python, URLs or HTML do it."""

    def of_character(character: str) -> str:
        code = ord(character)
        escapes = [rf"\\{{1,{_MOST_BACKSLASHES}}}(?:u00|x){code:02x}", f"%(?:25)*{code:02x}"]
        entities = [f"#0*{code};", f"#x0*{code:x};", *(name for name, x in html5.items() if x == character)]
        escapes += [f"&(?:amp;)*(?:{'|'.join(entities)})", *([r"\+"] if character == " " else [])]
        backslashes = "" if character.isalnum() else rf"\\{{0,{_MOST_BACKSLASHES}}}"
        return f"(?:(?i:{'|'.join(escapes)})|{backslashes}{re.escape(character)})"

    return re.compile("".join(map(of_character, text)))


def _shut(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def internal_errors_as_refusals() -> Iterator[None]:
    """Some servers refuse a feature with a status of 500."""
    try:
        yield
    except InternalError as error:
        raise Refused(500, f"it {error.reason}") from None
