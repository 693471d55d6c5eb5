"""A GGUF file's own tokenizer, as llama.cpp runs it."""

from pathlib import Path

from harness.engines.llama_cpp.binding import LlamaModel
from harness.engines.llama_cpp.file import read_gguf
from harness.tokenizer.base import Tokenizer


class GgufTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        file = read_gguf(path)
        self._model, vocabulary = LlamaModel(file.parts[0], vocabulary_only=True), file.vocabulary
        self.chat_template = file.metadata.get("tokenizer.chat_template", "")
        self.start_token, self.end_token = (
            vocabulary[token] if 0 <= token < len(vocabulary) else ""
            for token in (self._model.start_id, self._model.end_id)
        )
        if file.metadata.get("tokenizer.ggml.model") == "gpt2":
            name = file.metadata.get("tokenizer.ggml.pre", "unset")
            self.hint = f"; its pre-tokenizer, tokenizer.ggml.pre, is {name}"

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._model.tokenize(text, add_special_tokens=add_special_tokens)
