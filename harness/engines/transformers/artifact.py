"""A Hugging Face folder other than the reference's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.artifact import Artifact, TokenizerSource
from harness.compare.inventory import SETTINGS, Item, checked, not_examined
from harness.inventory.side_files import side_files
from harness.trace.declared import Declared
from harness.weights.finite import stored_in

_WEIGHTS = (".safetensors", ".bin", ".index.json")


class Checkpoint(Artifact):
    def tokenizers(self) -> list[TokenizerSource]:
        return [TokenizerSource(path=self.path)]

    def items(self, reference: Declared, originals: Path | None) -> Iterator[Item]:
        yield from side_files([x for x in self.files() if not x.name.endswith(_WEIGHTS)], reference, originals)
        own, expected = _tensors(self.path), _tensors(originals) if originals else {}
        if not own or not expected:
            yield not_examined("the weights", "they are compared only as safetensors files, beside the reference's")
        for name in own | expected if own and expected else ():
            if name in own and name in expected and np.array_equal(own[name], expected[name]):
                yield checked(f"tensor {name}", SETTINGS)
            else:
                yield not_examined(f"tensor {name}", "it is not the reference's bit for bit, so only outputs judge it")


def _tensors(folder: Path) -> dict[str, np.ndarray]:
    return {name: content for file in sorted(folder.glob("*.safetensors")) for name, _, content in stored_in(file)}
