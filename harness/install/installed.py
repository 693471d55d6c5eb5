"""Which builds of some packages a Python has. Another Python runs this file by its path."""

import hashlib
import importlib.metadata
import json
import sys
from collections.abc import Sequence


def builds(packages: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Each package's version, and a hash of its RECORD, which has the hash of each of its files."""
    return {
        package: (found.version, hashlib.sha256((found.read_text("RECORD") or "").encode()).hexdigest())
        for package in packages
        if (found := next(iter(importlib.metadata.distributions(name=package)), None))
    }


if __name__ == "__main__":
    print(json.dumps(builds(sys.argv[1:])))
