"""The package index that the user has configured, or a folder of wheels. unearth lists, and uv installs."""

import configparser
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from harness.support import cache
from harness.support.errors import HarnessError

if TYPE_CHECKING:
    from unearth import PackageFinder

_PYPI = "https://pypi.org/simple"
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
    def __init__(self, wheels: Path | None = None, announce: Callable[[str], None] = lambda _: None) -> None:
        wheels = wheels or (Path(named) if (named := os.environ.get("HARNESS_WHEELS")) else None)
        if wheels and not wheels.is_dir():
            raise HarnessError(f"--wheels: there is no folder {wheels}.")
        self.wheels, self._announce = wheels and wheels.resolve(), announce
        self.source = ["--no-index", "--offline", f"--find-links={wheels.resolve().as_uri()}"] if wheels else []

    def resolve(self, requirements: Sequence[str], *, prefer: Sequence[str] = ()) -> dict[str, str]:
        """A requirement for each package that is needed, keeping the `prefer`red versions where it can."""
        with tempfile.TemporaryDirectory() as folder:
            lock = Path(folder, "lock.txt")
            lock.write_text("\n".join(prefer))
            flags = ["--no-header", "--no-annotate", f"--output-file={lock}"]
            self._uv(["compile", "-", *flags], requirements)
            lines = [line for line in lock.read_text().splitlines() if line.strip()]
        return {canonicalize_name(Requirement(line).name): line for line in lines}

    def installed(self, name: str, requirement: str) -> Path:
        """A folder of the cache that holds this one package."""
        path = cache.entry(cache.Kind.PACKAGES, f"{name}-{sys.implementation.cache_tag}")
        if not cache.has(path):
            self._announce(f"installing {name}")
            with cache.work_folder() as folder:
                flags = ["--no-deps", "--compile-bytecode", f"--target={folder / 'package'}"]
                self._uv(["install", *flags, "-r", "-"], [requirement])
                cache.publish(folder / "package", path)
        return path

    def releases(self, package: str, bounds: str = "") -> list[str]:
        """The releases that have a wheel for this Python, newest first."""
        finder = self._finder(only_binary=[":all:"])
        try:
            found = {Version(each.version) for each in finder.find_all_packages(package) if each.version}
        except Exception as error:  # its HTTP client's errors have no base of its own
            raise HarnessError(f"The releases of {package} cannot be listed: {error}") from error
        return [str(x) for x in sorted(SpecifierSet(bounds).filter(found), reverse=True)]

    def source_release(self, package: str, version: str) -> Path:
        """A folder of the cache with the unpacked source archive, of the newest release where no version is given."""
        path = cache.entry(cache.Kind.PACKAGES, f"{package}-{version or 'newest'}-source")
        if not cache.has(path):
            finder = self._finder(no_binary=[":all:"])
            with cache.work_folder() as folder:
                try:
                    if not (found := finder.find_best_match(f"{package}=={version}" if version else package).best):
                        raise LookupError("the index has none")
                    finder.download_and_unpack(found.link, folder / "source", folder)
                except Exception as error:
                    raise CannotInstall(f"the source of {package} {version} cannot be had: {error}") from error
                cache.publish(folder / "source", path)
        return path

    def _finder(self, **kinds: Any) -> "PackageFinder":
        from unearth import PackageFinder  # it brings an HTTP client, which a plain run has no use for

        indexes, links = ([], [str(self.wheels)]) if self.wheels else _locations()
        finder = PackageFinder(index_urls=indexes, find_links=links, **kinds)
        if not indexes:
            finder.sources = [source for source in finder.sources if source["type"] != "index"]
        return finder

    def _uv(self, arguments: list[str], requirements: Sequence[str]) -> None:
        """Requirements go in through stdin, so that none can be taken for an option."""
        # Wheels only: building a source release would run its code, and take hours for these libraries.
        command = [find_uv_bin(), "pip", *arguments, "--quiet", "--only-binary=:all:", f"--python={sys.executable}"]
        env = ({} if self.source else _pip_settings()) | dict(os.environ) | {"NO_COLOR": "1"}
        given = "\n".join(requirements)
        done = subprocess.run([*command, *self.source], input=given, env=env, capture_output=True, text=True)
        if done.returncode:
            raise CannotInstall(" ".join(word for word in done.stderr.split() if word not in ("×", "╰─▶", "│"))[:400])


def _locations() -> tuple[list[str], list[str]]:
    """The indexes and the folders of wheels that uv would install from."""
    env = _pip_settings() | dict(os.environ)
    config: dict[str, Any] = {}
    for path in (platformdirs.user_config_path("uv") / "uv.toml", Path("uv.toml")):
        if path.is_file():
            values = tomllib.loads(path.read_text())
            config |= values | values.get("pip", {})
    named = {index["url"]: index.get("default") for index in config.get("index", [])}
    default = next((url for url, is_default in named.items() if is_default), config.get("index-url", _PYPI))
    from_variables = f"{env.get('UV_INDEX', '')} {env.get('UV_EXTRA_INDEX_URL', '')}".split()
    extra = [*named, *config.get("extra-index-url", []), *from_variables]
    indexes = [env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL") or default, *extra]
    links = [*config.get("find-links", []), *filter(None, env.get("UV_FIND_LINKS", "").split(","))]
    return list(dict.fromkeys(indexes)), links


def _pip_settings() -> dict[str, str]:
    config = configparser.RawConfigParser(strict=False)
    users = (Path.home() / ".pip", platformdirs.user_config_path("pip"))
    shared = [Path("/etc/xdg/pip"), Path("/etc"), *users, Path(sys.prefix)]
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
