"""The tokenizer that lies beside an export, as transformers.js reads it."""

from pathlib import Path

import tokenizers

from harness.engines.onnxruntime.layout import layout_of
from harness.files import read_json
from harness.protocol import Unsupported
from harness.worker.own_tokenizer import OwnTokenizer


class ExportedTokenizer(OwnTokenizer):
    def __init__(self, path: Path) -> None:
        layout = layout_of(path)
        if not (file := layout.beside("tokenizer.json")):
            raise Unsupported("there is no tokenizer.json beside the export")
        self._tokenizer = tokenizers.Tokenizer.from_file(str(file))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if template := layout.beside("chat_template.jinja"):
            self.chat_template = template.read_text(encoding="utf-8")
        elif (config := layout.beside("tokenizer_config.json")) and isinstance(
            x := read_json(config).get("chat_template", ""), str
        ):
            self.chat_template = x

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
