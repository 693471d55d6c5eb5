"""Corrects a GGUF file's tokenizer. What the reference does not spell out is found by trying llama.cpp's choices."""

import contextlib
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.engines.llama_cpp import inventory
from harness.engines.llama_cpp.binding import LlamaModel
from harness.engines.llama_cpp.file import CONTROL, NORMAL, STOP_ROLES, USER_DEFINED, Gguf
from harness.engines.llama_cpp.rewriting import Header
from harness.engines.llama_cpp.tokenizer import TEMPLATE, GgufTokenizer, type_item
from harness.fix.fixer import Change, Diagnosis, problems_in, setting_change
from harness.support.spelling import counted
from harness.tokenizer.base import DEFAULT, templates_of
from harness.tokenizer.comparison import as_trained, original_of, texts_to_compare
from harness.tokenizer.request import AWKWARD, TokenizerRequest
from harness.tokenizer.tables import merges_of
from harness.tokenizer.templates import template_item
from harness.tokenizer.tokenizing import vocabulary_of

_KEY = "tokenizer.ggml."
# One name for each way in which llama.cpp cuts text before it merges, the commonest first. A build may lack some.
_PRE_TOKENIZERS = (
    "gpt-2 llama-bpe qwen2 qwen35 tekken gpt-4o smollm deepseek-v3 deepseek-llm deepseek-coder falcon glm4 chatglm-bpe "
    "stablelm2 dbrx bloom viking jais-2 chameleon kimi-k2 seed-coder bailingmoe grok-2 superbpe hunyuan-dense afmoe "
    "exaone-moe youtu tiny_aya gemma4 tekken-num3 minicpm5 laguna whitespace default"
)
_MIXED_TEXTS = 200  # these tell apart the pre-tokenizers that agree on the check's own texts


class TokenizerFixer:
    def __init__(self, file: Gguf, header: Header, diagnosis: Diagnosis, scratch: Path) -> None:
        self._file, self._header, self._diagnosis, self._trial = file, header, diagnosis, scratch / "trial.gguf"
        self.values: dict[str, Any] = {}
        self.changes: list[Change] = []
        self._correct_vocabulary()
        self._correct_special_tokens()
        if diagnosis.texts and (diagnosis.has_wrong_tokens or diagnosis.has_failed_audit):
            self._correct_tables(diagnosis.texts)
            self._correct_rules(diagnosis.texts)
            self._correct_added_tokens()
            self._correct_template(diagnosis.texts)

    def _set(self, key: str, value: Any, result: str = "") -> None:
        self.values[key] = value
        self.changes.append(setting_change(key, self._file.metadata.get(key), value, result))

    def _set_table(self, name: str, table: list[Any]) -> None:
        own = self._file.metadata.get(key := _KEY + name, [])
        if table != own:
            self.values[key] = table
            wrong = [at for at, (x, y) in enumerate(itertools.zip_longest(own, table)) if x != y]
            fault = f"{key} differs in {counted(len(wrong), 'place')}, first at number {wrong[0]}"
            self.changes.append(Change(fault, f"write the reference's {key}"))

    def _correct_vocabulary(self) -> None:
        tokens = list(self._file.metadata.get(f"{_KEY}tokens", []))
        right = vocabulary_of(self._diagnosis.tokenizer)[: self._diagnosis.facts.tokens]
        is_word_piece = self._file.metadata.get(f"{_KEY}model") == "bert"
        for token, (own, text) in enumerate(zip(self._file.vocabulary, right, strict=False)):
            if own != text:
                is_marked = is_word_piece and self._file.token_types[token] != CONTROL
                tokens[token] = text if not is_marked else text[2:] if text.startswith("##") else f"▁{text}"
        self._set_table("tokens", tokens)

    def _correct_special_tokens(self) -> None:
        file, facts = self._file, self._diagnosis.facts
        if file.task == "decoder" and facts.end_ids and file.token("eos") not in facts.end_ids:
            self._set(f"{_KEY}eos_token_id", facts.end_ids[0])
        for key in (f"{_KEY}{role}_token_id" for role in STOP_ROLES[1:] if file.token(role) is not None):
            if problems_in([inventory.file_item(file, key, file.metadata[key], self._diagnosis.declared)]):
                self._set(key, None)
        are_suspect = self._diagnosis.has_wrong_tokens or self._diagnosis.has_failed_audit
        for role, name in {"bos": "bos", "unknown": "unk"}.items() if are_suspect else ():
            right = getattr(self._diagnosis.tokenizer, f"{name}_token_id")
            if right is not None and file.token(role) not in (None, right):
                self._set(f"{_KEY}{role}_token_id", right)

    def _correct_tables(self, request: TokenizerRequest) -> None:
        original, kinds = original_of(request), self._file.token_types
        for token, text in enumerate(self._file.vocabulary[: len(original.loaded)]):
            if (item := type_item(self._file, token, text, kinds[token], original)) and problems_in([item]):
                kinds[token] = {None: NORMAL, True: CONTROL, False: USER_DEFINED}[original.added.get(token)]
        if kinds != self._file.token_types:
            self._set_table("token_type", kinds)
        if f"{_KEY}merges" in self._file.metadata and original.forms and (merges := merges_of(original.forms[0])):
            self._set_table("merges", merges)
        with self._loaded() as model:
            ends = [token for token in request.end_ids if token < model.width and not model.stops_at(token)]
        free = [
            key
            for role in ("eot", "eom")
            if (self._file.metadata | self.values).get(key := f"{_KEY}{role}_token_id") is None
        ]
        for key, token in zip(free, ends if self._file.task == "decoder" else (), strict=False):
            self._set(key, token)

    def _correct_rules(self, request: TokenizerRequest) -> None:
        """Takes the one setting under which the check's texts get the reference's ids, and most of some others do."""
        encode = as_trained(self._diagnosis.folder, self._diagnosis.tokenizer)
        texts = texts_to_compare(self._tokenizer(), self._diagnosis.tokenizer, encode, request)
        groups = [[(x, encode(x, add_special_tokens=False)) for x in each] for each in (texts, _mixed_texts())]

        def misses(**changes: Any) -> list[int]:
            with self._loaded(changes) as model:
                return [sum(model.tokenize(x, add_special_tokens=False) != ids for x, ids in each) for each in groups]

        if not misses()[0]:
            return
        found: list[tuple[int, int, str, Any]] = []
        for key, value in self._choices():
            with contextlib.suppress(RuntimeError):  # this build does not know it
                if not (counts := misses(**{key: value}))[0]:
                    found.append((counts[1], len(found), key, value))
                if not any(counts):
                    break
        if found:
            self._set(*min(found)[2:], f"All {len(texts)} test texts then get the reference's tokens.")

    def _choices(self) -> Iterator[tuple[str, Any]]:
        if self._file.metadata.get(f"{_KEY}model") == "gpt2":
            yield from ((f"{_KEY}pre", name) for name in _PRE_TOKENIZERS.split())
        yield from ((_KEY + x, on) for x in ("add_space_prefix", "remove_extra_whitespaces") for on in (False, True))

    def _correct_added_tokens(self) -> None:
        tokenizer = self._diagnosis.tokenizer
        right = [tokenizer("a").input_ids, as_trained(self._diagnosis.folder, tokenizer)("a", add_special_tokens=True)]
        with self._loaded() as model:
            own, (plain, *_) = (model.tokenize("a", add_special_tokens=added) for added in (True, False))
        for role, end in {"bos": 0, "eos": -1}.items() if own not in right else ():
            if (own[end] != plain) != (is_added := right[0][end] != plain):
                self._set(f"{_KEY}add_{role}_token", is_added)

    def _correct_template(self, request: TokenizerRequest) -> None:
        reference = self._diagnosis.tokenizer
        if (item := template_item(self._tokenizer(), reference, request.prompts)) and problems_in([item]):
            right = {name: _with_its_tokens(text, reference) for name, text in templates_of(reference).items()}
            values: dict[str, Any] = dict.fromkeys(key for key in self._file.metadata if key.startswith(TEMPLATE))
            values |= {TEMPLATE if name == DEFAULT else f"{TEMPLATE}.{name}": text for name, text in right.items()}
            self.values |= values | {f"{TEMPLATE}s": sorted(right.keys() - {DEFAULT}) or None}
            action = f"write the reference's chat template into {TEMPLATE}" if right else f"remove {TEMPLATE}"
            self.changes.append(Change(f"{TEMPLATE} does not write what the reference's template does", action))

    def _tokenizer(self) -> GgufTokenizer:
        self._write_trial({})
        return GgufTokenizer(self._trial)

    def _loaded(self, changes: dict[str, Any] | None = None) -> contextlib.closing[LlamaModel]:
        """The vocabulary with the corrections so far, and these too."""
        self._write_trial(changes or {})
        read_as = "llama" if self._file.task == "decoder" else ""
        return contextlib.closing(LlamaModel(self._trial, vocabulary_only=True, read_as=read_as))

    def _write_trial(self, changes: dict[str, Any]) -> None:
        self._trial.unlink(missing_ok=True)  # the last one may still be mapped
        alone = dict.fromkeys(("split.no", "split.count", "split.tensors.count"))
        self._header.write(self._trial, self.values | changes | alone, with_tensors=False)


def _with_its_tokens(template: str, reference: Any) -> str:
    """llama.cpp gives a template only the BOS and EOS tokens, so this sets the others that it names."""
    tokens = {name: x for name, x in reference.special_tokens_map.items() if name not in ("bos_token", "eos_token")}
    lines = [
        f"{{% set {name} = {json.dumps(x, ensure_ascii=False)} %}}" for name, x in tokens.items() if name in template
    ]
    return "".join(lines) + template


def _mixed_texts() -> list[str]:
    draw, pieces = random.Random(0), [x for text in AWKWARD for x in (text[: len(text) // 2], text[len(text) // 2 :])]
    return ["".join(draw.choices([*pieces, *" \n\t'.,0aZ"], k=6)) for _ in range(_MIXED_TEXTS)]
