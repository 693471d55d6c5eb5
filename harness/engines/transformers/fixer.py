"""Corrects the files beside a checkpoint's weights."""

from pathlib import Path

from harness.artifact import Artifact
from harness.fix.fixer import Diagnosis, Fixer
from harness.fix.folder_copy import FolderCopy
from harness.fix.side_files import restore_config, restore_side_files
from harness.golden.declared import modules_in
from harness.inventory.side_files import KNOWN


class CheckpointFixer(Fixer):
    def __init__(self, artifact: Artifact, diagnosis: Diagnosis, scratch: Path) -> None:
        self._copy, config = FolderCopy(artifact.path), artifact.model_config()
        beside = [file for file in artifact.files() if file.name in (*KNOWN, *modules_in(diagnosis.folder))]
        self.changes = [
            *restore_side_files(self._copy, beside, diagnosis, is_whole=bool(config)),
            *(restore_config(self._copy, config, diagnosis) if config else ()),
        ]

    def write(self, destination: Path, *, links: bool) -> Path:
        self._copy.write(destination, links=links)
        return destination
