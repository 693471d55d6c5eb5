"""uv, pointed at the package index that the user has configured, or at a folder of wheels."""

import configparser
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from harness import cache
from harness.errors import HarnessError

# uv does not read pip's settings, and a company's index is usually set there.
_FROM_PIP = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "cert": "SSL_CERT_FILE",
}


class CannotInstall(Exception):
    pass


class Index:
    def __init__(self, wheels: Path | None = None) -> None:
        if wheels and not wheels.is_dir():
            raise HarnessError(f"--wheels: there is no folder {wheels}.")
        self.source = ["--no-index", "--offline", f"--find-links={wheels.resolve().as_uri()}"] if wheels else []

    def resolve(
        self, requirements: Sequence[str], *, prefer: Sequence[str] = (), alone: bool = False
    ) -> dict[str, str]:
        """A requirement for each package that is needed, keeping the `prefer`red versions where it can."""
        with tempfile.TemporaryDirectory() as folder:
            lock = Path(folder, "lock.txt")
            lock.write_text("\n".join(prefer))
            flags = ["--no-header", "--no-annotate", f"--output-file={lock}", *["--no-deps"] * alone]
            self._uv(["compile", "-", *flags], requirements)
            lines = [line for line in lock.read_text().splitlines() if line.strip()]
        return {canonicalize_name(Requirement(line).name): line for line in lines}

    def installed(self, name: str, requirement: str, announce: Callable[[str], None] = lambda _: None) -> Path:
        """A folder of the cache that holds this one package."""
        path = cache.entry("packages", f"{name}-{sys.implementation.cache_tag}")
        if not cache.has(path):
            announce(f"installing {name}")
            with cache.work_folder() as folder:
                flags = ["--no-deps", "--compile-bytecode", f"--target={folder / 'package'}"]
                self._uv(["install", *flags, "-r", "-"], [requirement])
                cache.publish(folder / "package", path)
        return path

    def releases(self, package: str, bounds: str = "") -> Iterator[str]:
        """Newest first, and only those that this Python can install."""
        below = ""
        while True:
            try:
                found = self.resolve([package + ",".join(filter(None, (bounds, below)))], alone=True)
            except CannotInstall as error:
                if "No solution found" in str(error):
                    return
                raise HarnessError(f"The releases of {package} cannot be listed: {error}") from error
            yield (version := found[package].partition("==")[2])
            below = f"<{version.partition('+')[0]}"

    def _uv(self, arguments: list[str], requirements: Sequence[str]) -> None:
        """Requirements go in through stdin, so that none can be taken for an option."""
        # Wheels only: building a source release would run its code, and take hours for these libraries.
        command = [find_uv_bin(), "pip", *arguments, "--quiet", "--only-binary=:all:", f"--python={sys.executable}"]
        env = ({} if self.source else _pip_settings()) | dict(os.environ) | {"NO_COLOR": "1"}
        done = subprocess.run(
            [*command, *self.source], input="\n".join(requirements), env=env, capture_output=True, text=True
        )
        if done.returncode:
            raise CannotInstall(" ".join(word for word in done.stderr.split() if word not in ("×", "╰─▶", "│"))[:400])


def _pip_settings() -> dict[str, str]:
    config = configparser.RawConfigParser(strict=False)
    shared = [
        Path("/etc/xdg/pip"),
        Path("/etc"),
        Path.home() / ".pip",
        platformdirs.user_config_path("pip"),
        Path(sys.prefix),
    ]
    config.read([*(folder / "pip.conf" for folder in shared), os.environ.get("PIP_CONFIG_FILE", "")])
    settings = {}
    for name, variable in _FROM_PIP.items():
        configured = config.get("install", name, fallback=config.get("global", name, fallback=""))
        words = os.environ.get(f"PIP_{name.upper().replace('-', '_')}", configured).split()
        # pip passes over a local index that is not there, and uv stops at it.
        words = [x for x in words if not x.startswith(("file:", "/")) or Path(x.removeprefix("file://")).exists()]
        if words:
            settings[variable] = ("," if name == "find-links" else " ").join(words)
    # pip takes the best version from all its indexes, where uv would stop at the first that has the name.
    return settings | ({"UV_INDEX_STRATEGY": "unsafe-best-match"} if "UV_EXTRA_INDEX_URL" in settings else {})
