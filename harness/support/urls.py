"""Servers' URLs, as users give them."""

from urllib.parse import urlsplit

KEY_VARIABLE = "HARNESS_API_KEY"


def is_url(text: object) -> bool:
    return isinstance(text, str) and text.lower().startswith(("http://", "https://"))


def root_of(url: str) -> str:
    """Takes a server's root or its /v1. Raises ValueError, which never repeats the URL: it may have a key in it."""
    parts = urlsplit(url)
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError(f"a server's URL has no name, password or query. Give a key in {KEY_VARIABLE}")
    if (
        not is_url(url)
        or not parts.hostname
        or parts.port == 0
        or not (url.isascii() and url.isprintable())
        or " " in url
    ):
        raise ValueError("a server's URL reads like http://localhost:8000")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"
