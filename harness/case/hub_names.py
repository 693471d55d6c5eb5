"""The forms in which people name a model, or one file of it, on the hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

_SITE = r"hf:/+(?:models/)?|(?:https?:/+)?(?:www\.)?(?:hf|huggingface)\.co/"  # as a path, a URL has only one slash
_REVISION = r"refs/(?:pr|convert)/[^/:]+|[^/:@]+"
_NAME = re.compile(
    rf"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<before>{_REVISION}))?"
    rf"(?:/(?:(?:blob|resolve|tree|raw|commit)/(?P<in_url>{_REVISION})/?)?(?P<file>[^@]*)|:(?P<tag>\w[\w.-]*))?"
    r"(?:@(?P<after>.+))?"
)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None = None
    file: str = ""  # or a folder
    tag: str = ""  # as servers take it after a colon: a type, a file's name, or `latest`

    def with_file(self, file: str) -> str:
        return f"{self.repository}/{file}" + (f"@{self.revision}" if self.revision else "")


def hub_name(text: str) -> HubName | None:
    if not (parts := _NAME.fullmatch(without_the_site(text))):
        return None
    revision = parts["before"] or parts["in_url"] or parts["after"]
    return HubName(
        parts["repository"], revision and unquote(revision), (parts["file"] or "").rstrip("/"), parts["tag"] or ""
    )


def without_the_site(text: str) -> str:
    """The address of a model's or a file's page, on the hub or on its mirror, as a name."""
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    sites = [_SITE, *([re.escape(f"{mirror}/").replace("//", "/+")] if mirror else [])]
    site = re.match("|".join(sites), text)
    if not site:
        return text
    url = urlsplit(text[site.end() :].replace(":", "%3A"))
    path = "/".join([url.path, *parse_qs(url.query).get("show_file_info", [])])
    return "%2F".join(map(unquote, re.split("%2[Ff]", path)))  # a branch's name may have a slash


def is_on_hub(name: str, folder: Path) -> bool:
    """A name whose first part is a folder here is a path, even if it is mistyped."""
    return bool(hub_name(name)) and not (folder / name.partition("/")[0]).exists()
