"""Holds a tokenizer and its chat template to the reference's. The other probes are sent ids, and see neither."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from harness.support.errors import HarnessError
from harness.support.files import read_json
from harness.support.spelling import quoted
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.tokenizing import load_tokenizer
from harness.wire.failures import describe_error
from harness.wire.jobs import CompareTokenizers, Prompt

Difference = tuple[str, str]  # what is wrong, and an example
Allowed = Sequence[Sequence[list[int]]]  # for each text, the ids that may be given for it

# Pre-tokenizers differ in how they cut digits, spaces, contractions and scripts.
AWKWARD = (
    *("1 22 333 4444 55555 666666 1234567890", "3.14159, -0.5 and 1,000,000", "2024-01-31T09:05:00Z", "x  1", "a1b22"),
    *("one  two   three    four", " leading", "trailing  ", "\ttab\t\tand\n\nlines\r\n", "end.\n\n\nNext", " \n "),
    *("I'm sure they'll say it's John's, WE'RE DONE", "don’t “quote” me — ever…"),
    "camelCaseWord HTTPServer snake_case",
    *("if (a[i] >= 0x1F) {\n    return -1;\n}", "https://example.org/a/b?c=1&d=%20", "!!!???...///###", "$5 (50%)"),
    *("Grüße aus Köln, señor", "Привет, мир", "Καλημέρα"),
    *("你好，世界。", "こんにちはカタカナ", "안녕하세요", "مرحبا بالعالم"),
    *("नमस्ते दुनिया", "สวัสดีครับ", "🙂 👍🏽 👨‍👩‍👧", "a\u00a0b ½ x² ٣٤٥"),
)
_USER, _ASSISTANT = {"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is 4."}
CONVERSATIONS = (
    [_USER],
    [{"role": "system", "content": "Answer briefly."}, _USER],
    [_USER, _ASSISTANT, {"role": "user", "content": " And 3 + 3?\n"}],
)
_MOST_SPECIAL = 8
_SHOWN = 40  # characters
_RESAVED = (
    "transformers 5 saved the reference's tokenizer, and can drop rules from it. "
    "Try --tokenizer with the model that it first came from."
)


def compare_tokenizers(own: Tokenizer, job: CompareTokenizers, progress: Callable[[str], None]) -> list[Difference]:
    reference = load_tokenizer(job.reference)
    if prompts := own.encode_prompts(job.prompts, *job.languages):
        names, recorded = [f"prompt {n}" for n, _ in enumerate(prompts, 1)], [[ids] for ids in job.recorded]
        if differences := [*_other_ids(job.title, names, recorded, prompts, reference)]:
            return differences  # the other texts would show the same fault again

    encode = _as_trained(Path(job.reference), reference)
    # A token that only tokenizer_config.json makes special is cut either way, by whoever reads the files.
    special = [
        f"a{token}b {token} c"
        for token in reference.all_special_tokens[:_MOST_SPECIAL]
        if reference.convert_tokens_to_ids(token) in encode(f"a{token}b", add_special_tokens=False)[1:]
    ]
    texts = [*AWKWARD, *special, *(prompt for prompt in job.prompts if isinstance(prompt, str))]
    names, as_trained = [quoted(x[:_SHOWN]) for x in texts], [encode(x, add_special_tokens=False) for x in texts]
    either = list(zip(as_trained, reference(texts, add_special_tokens=False).input_ids, strict=True))
    cut = []
    for name, text in zip(names, texts, strict=True):
        progress(f"tokenizing {name}")  # so that an engine's abort names the text
        cut.append(own.encode(text, add_special_tokens=False))

    expected: Allowed = either if own.may_be_resaved else [[ids] for ids in as_trained]
    differences = [*_other_ids(job.title, names, expected, cut, reference, own.hint)]
    if not differences and (configured := _through_transformers(own, texts)):
        hint = ", with the tokenizer_config.json beside it"
        differences += _other_ids(job.title, names, either, configured, reference, hint)
    # A dropped rule changes a few texts, and another model's tokenizer most.
    if 0 < sum(map(operator.ne, cut, as_trained)) < len(texts) / 4 and _was_resaved(Path(job.reference)):
        differences = [(reason, f"{where} {_RESAVED}") for reason, where in differences]
    return [*differences, *_start_and_end(own, encode, reference), *_template(own, reference, job.prompts)]


def _through_transformers(own: Tokenizer, texts: list[str]) -> list[list[int]]:
    try:
        return list(load_tokenizer(str(own.folder))(texts, add_special_tokens=False).input_ids) if own.folder else []
    except HarnessError:
        return []  # its users read tokenizer.json some other way


def _was_resaved(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return config.exists() and "backend" in read_json(config)  # a key that only transformers 5 writes


def _as_trained(folder: Path, reference: Any) -> Callable[..., list[int]]:
    """tokenizer.json is what the model was trained with. transformers rebuilds some tokenizers without its rules."""
    if not (file := folder / "tokenizer.json").exists():
        return lambda text, **options: list(reference(text, **options).input_ids)
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text, **options: list(tokenizer.encode(text, **options).ids)


def _other_ids(
    title: str, names: list[str], right: Allowed, cut: list[list[int]], reference: Any, hint: str = ""
) -> Iterator[Difference]:
    rows = zip(names, right, cut, strict=True)
    if wrong := [(name, allowed[0], actual) for name, allowed, actual in rows if actual not in allowed]:
        name, expected, actual = min(wrong, key=lambda each: len(each[0]))
        at = _common_start(expected, actual)
        wanted, got = (", ".join(quoted(reference.decode([x])) for x in ids[at : at + 4]) for ids in (expected, actual))
        yield (
            f"{title} gives other ids than the reference's for {len(wrong)} of {len(names)} texts{hint}",
            f"In {name}: the tokens [{wanted}] expected, [{got}] here.",
        )


def _start_and_end(own: Tokenizer, encode: Callable[..., list[int]], reference: Any) -> Iterator[Difference]:
    if own.start_token is not None and reference.bos_token and own.start_token != reference.bos_token:
        yield f"the start token is {quoted(own.start_token)}, not {quoted(reference.bos_token)}", ""
    if own.may_be_resaved and hasattr(reference, "src_lang"):
        return  # the caller sets the language, and a copy only has the last one that was set
    # tokenizer_config.json can overrule tokenizer.json here, so either answer is the reference's.
    expected = [list(reference("a").input_ids), encode("a", add_special_tokens=True)]
    actual = own.encode("a", add_special_tokens=True)
    if actual not in expected and own.encode("a", add_special_tokens=False) == encode("a", add_special_tokens=False):
        wanted, got = (quoted(reference.decode(ids)) for ids in (expected[0], actual))
        yield "its tokenizer adds other start or end tokens to a text", f"{wanted} expected, {got} here."


def _template(own: Tokenizer, reference: Any, prompts: list[Prompt]) -> Iterator[Difference]:
    if own.chat_template is None or not getattr(reference, "chat_template", None):
        return
    if not own.chat_template:
        yield "it has no chat template, and the reference has one", ""
        return
    tokens = {"bos_token": own.start_token, "eos_token": own.end_token}
    theirs = {key: token for key, token in tokens.items() if token and getattr(reference, key)}
    theirs["chat_template"] = own.chat_template
    for messages in (*CONVERSATIONS, *(prompt for prompt in prompts if isinstance(prompt, list))):
        for answering in (True, False):
            expected, actual = (_rendered(reference, messages, answering, each) for each in ({}, theirs))
            if expected != actual:
                at = max(0, _common_start(expected, actual) - _SHOWN // 4)
                where = f"{quoted(expected[at:][:_SHOWN])} expected, {quoted(actual[at:][:_SHOWN])} here."
                yield "its chat template renders a conversation differently from the reference's", where
                return


def _rendered(reference: Any, messages: Any, answering: bool, options: dict[str, Any]) -> str:
    try:
        return str(reference.apply_chat_template(messages, add_generation_prompt=answering, tokenize=False, **options))
    except Exception as error:  # a template may refuse a system message, and then its copy must too
        return describe_error(error)


def _common_start(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
