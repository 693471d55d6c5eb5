"""Reads what a reference's files declare."""

import json
from pathlib import Path

from harness.golden.declared import Declared, modules_in, poolings_in
from harness.reference import architecture
from harness.support.files import read_table


def declared_by(folder: Path) -> Declared:
    config = json.loads(architecture.config_in(str(folder)).to_json_string(use_diff=False))
    generation = folder / "generation_config.json"
    return Declared(
        config={key: value for key, value in config.items() if "label" not in key and not key.startswith("_")},
        written={key: value for key, value in read_table(folder / "config.json").items() if key != "_name_or_path"},
        generation=read_table(generation) if generation.exists() else {},
        modules=list(modules_in(folder).values()),
        poolings=poolings_in(folder),
    )
