"""conda-forge's releases of llama.cpp."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from harness.install.index import CannotInstall
from harness.support import cache
from harness.support.errors import HarnessError


def releases() -> list[str]:
    try:
        found = json.loads(_micromamba("search", "llama.cpp"))["result"]["pkgs"]
    except CannotInstall as error:
        raise HarnessError(f"The builds of llama.cpp cannot be listed: {error}.") from error
    numbers = {x["version"] for x in found if x["version"].isdigit() and x["build"].startswith("cpu")}
    return sorted(numbers, key=int, reverse=True)


def build(version: str) -> Path:
    """conda-forge's, since PyPI has llama.cpp only as source, and that takes many minutes a release to build."""
    path = cache.entry(cache.Kind.PACKAGES, f"llama.cpp-{version}")
    if not cache.has(path):
        with cache.work_folder() as folder:
            _micromamba("create", "--yes", "--prefix", str(folder / "build"), f"llama.cpp={version}=cpu*")
            cache.publish(folder / "build", path)
    return path


def _micromamba(*arguments: str) -> str:
    if not (program := shutil.which("micromamba")):
        raise CannotInstall(
            "releases of llama.cpp come from conda-forge. Install micromamba, or give variants a `build`"
        )
    line = [program, *arguments, "--json", "--override-channels", "--channel=conda-forge"]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace", env=os.environ | {"NO_COLOR": "1"})
    if done.returncode:
        raise CannotInstall(" ".join((done.stderr or done.stdout).split())[:400])
    return done.stdout
