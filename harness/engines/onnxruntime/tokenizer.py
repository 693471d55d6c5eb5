"""The tokenizer that lies beside an export."""

from pathlib import Path

from harness.engines.onnxruntime.layout import layout_of
from harness.tokenizer.base import TokenizerFiles


class ExportedTokenizer(TokenizerFiles):
    def __init__(self, path: Path) -> None:
        super().__init__(layout_of(path).beside)
