"""Corrects the files beside an export's graphs. What the exporter has put into a graph stays as it is."""

import os
from collections.abc import Iterator
from pathlib import Path

from harness.engines.onnxruntime import genai
from harness.engines.onnxruntime.artifact import Export
from harness.fix.fixer import Change, Diagnosis, Fixer, setting_change
from harness.fix.folder_copy import FolderCopy
from harness.fix.side_files import restore_config, restore_side_files
from harness.golden.declared import Declared, end_ids_in, modules_in
from harness.inventory import generation
from harness.inventory.side_files import KNOWN
from harness.support.files import read_table

_DOCUMENTS = ("README", "LICEN", "NOTICE")


class ExportFixer(Fixer):
    """A folder is copied whole. Of a graph that is named by itself, the copy has the side files and the documents."""

    def __init__(self, artifact: Export, diagnosis: Diagnosis, scratch: Path) -> None:
        files, self._path = artifact.examined_files(), artifact.path
        root = Path(os.path.commonpath([x.parent for x in files] + [artifact.path] * artifact.path.is_dir()))
        own = [x for x in root.iterdir() if x.name in modules_in(root) or x.name.upper().startswith(_DOCUMENTS)]
        self._copy, config = (
            FolderCopy(root, None if artifact.path == root else [*files, *own]),
            artifact.model_config(),
        )
        beside = [x for x in files if x.name in (*KNOWN, *modules_in(diagnosis.folder))]
        self.changes = [
            *restore_side_files(self._copy, beside, diagnosis),
            *(restore_config(self._copy, config, diagnosis) if config else ()),
        ]
        if file := artifact.layout.beside(genai.CONFIG):
            self.changes += self._correct_genai_config(file, diagnosis.declared)

    def write(self, destination: Path, *, links: bool) -> Path:
        self._copy.write(destination, links=links)
        return destination / self._path.relative_to(self._copy.root)

    def _correct_genai_config(self, file: Path, reference: Declared) -> Iterator[Change]:
        config, defaults = read_table(file), generation.DEFAULTS | generation.of_reference(reference)
        model, search, changes = config.get("model", {}), config.get("search", {}), []
        if generation.stops("", end_ids_in(model), reference).verdict.is_fault:
            changes.append((model, "eos_token_id", sorted(reference.end_ids)))
        for key in search:
            if genai.search_item(key, search, reference).verdict.is_fault:
                changes.append((search, key, defaults[key]))
        for table, key, value in changes:
            yield setting_change(f"{key} in {genai.CONFIG}", table.pop(key, None), value)
            table |= {} if value is None else {key: value}
        if changes:
            self._copy.put_json(file.relative_to(self._copy.root), config)
