"""Holds a tokenizer and its chat template to the reference's. The other probes are sent ids, and see neither."""

import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from harness.core.finding import Finding, checked, wrong
from harness.support.errors import HarnessError
from harness.support.spelling import common_start, quoted
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.request import AWKWARD, TokenizerRequest
from harness.tokenizer.rules import was_resaved
from harness.tokenizer.tables import Original
from harness.tokenizer.templates import template_item
from harness.tokenizer.tokenizing import load_tokenizer, tokenize

Allowed = Sequence[Sequence[list[int]]]  # for each text, the ids that may be given for it

_MOST_SPECIAL, _MOST_STRIPPING = 8, 64
_SHOWN = 40  # characters
_RESAVED = (
    "First rule out the reference: transformers 5 saved its tokenizer, and can drop rules from it, so the file may be "
    "the right one. Run again, and add --tokenizer with the model that it first came from. Its own template and "
    "tokens are kept."
)


class Difference(NamedTuple):
    reason: str
    example: str = ""
    advice: str = ""  # where the fault may be the reference's


def compare_tokenizers(
    own: Tokenizer, job: TokenizerRequest, progress: Callable[[str], None]
) -> tuple[list[Difference], list[Finding]]:
    original = original_of(job)
    encode = as_trained(original.folder, original.loaded)
    differences = _on_texts(own, original.loaded, encode, job, progress)
    template = template_item(own, original.loaded, job.prompts)
    if template and template.verdict.is_fault:  # a fault of its own, whatever else is wrong
        differences.append(Difference(f"{template.subject} {template.reason}"))
    progress("comparing tokens")
    return differences, [
        *filter(None, [template]),
        *own.items(original),
        _added_tokens(own, original, encode, job.tokens),
    ]


def original_of(job: TokenizerRequest) -> Original:
    return Original(
        load_tokenizer(job.reference), Path(job.reference), job.end_ids, job.longest, job.generates, job.has_token_types
    )


def texts_to_compare(
    own: Tokenizer, reference: Any, encode: Callable[..., list[int]], job: TokenizerRequest
) -> list[str]:
    # A token that only tokenizer_config.json makes special is cut either way, by whoever reads the files.
    special = [
        f"a{token}b {token} c"
        for token in reference.all_special_tokens[:_MOST_SPECIAL]
        if reference.convert_tokens_to_ids(token) in encode(f"a{token}b", add_special_tokens=False)[1:]
        and reference.convert_tokens_to_ids(token) < job.tokens
    ]
    stripping = [
        x.content for at, x in reference.added_tokens_decoder.items() if (x.lstrip or x.rstrip) and at < job.tokens
    ]
    special += [f"a {token}\n b" for token in stripping[:_MOST_STRIPPING]]  # these take the white space beside them
    awkward = [text for text in AWKWARD if not own.is_known_to_differ(text)]
    return [*awkward, *special, *(prompt for prompt in job.prompts if isinstance(prompt, str))]


def _on_texts(
    own: Tokenizer,
    reference: Any,
    encode: Callable[..., list[int]],
    job: TokenizerRequest,
    progress: Callable[[str], None],
) -> list[Difference]:
    if prompts := own.encode_prompts(job.prompts, *job.languages):
        names, recorded = [f"prompt {n}" for n, _ in enumerate(prompts, 1)], [[ids] for ids in job.recorded]
        if "strftime_now" in str(reference.chat_template):  # a golden may have the day on which it was recorded
            recorded = [[ids] for ids in tokenize(reference, job.prompts, *job.languages)]
        if differences := [*_other_ids(job.title, names, recorded, prompts, reference)]:
            return differences  # the other texts would show the same fault again

    texts = texts_to_compare(own, reference, encode, job)
    names, trained = [quoted(x[:_SHOWN]) for x in texts], [encode(x, add_special_tokens=False) for x in texts]
    either = list(zip(trained, reference(texts, add_special_tokens=False).input_ids, strict=True))
    cut = []
    for name, text in zip(names, texts, strict=True):
        progress(f"tokenizing {name}")  # so that an engine's abort names the text
        cut.append(own.encode(text, add_special_tokens=False))

    expected: Allowed = either if own.may_be_resaved else [[ids] for ids in trained]
    differences = [*_other_ids(job.title, names, expected, cut, reference, own.hint)]
    if not differences and (configured := _through_transformers(own, texts)):
        hint = ", with the tokenizer_config.json beside it"
        differences += _other_ids(job.title, names, either, configured, reference, hint)
    if not differences and own.unread_file:
        direct = as_trained(own.unread_file.parent, None)
        hint = ", where a program reads its tokenizer.json as it is"
        differences += _other_ids(
            job.title, names, either, [direct(x, add_special_tokens=False) for x in texts], reference, hint
        )
    # A dropped rule changes a few texts, and another model's tokenizer most.
    may_lack_rules = was_resaved(Path(job.reference)) and not job.has_rules_of_its_base
    if may_lack_rules and 0 < sum(map(operator.ne, cut, trained)) < len(texts) / 4:
        differences = [each._replace(advice=_RESAVED) for each in differences]
    return [*differences, *_start_and_end(own, encode, reference)]


def _through_transformers(own: Tokenizer, texts: list[str]) -> list[list[int]]:
    try:
        return list(load_tokenizer(str(own.folder))(texts, add_special_tokens=False).input_ids) if own.folder else []
    except HarnessError:
        return []  # its users read tokenizer.json some other way


def as_trained(folder: Path, reference: Any) -> Callable[..., list[int]]:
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
        at = common_start(expected, actual)
        wanted, got = (", ".join(quoted(_piece(reference, x)) for x in ids[at : at + 4]) for ids in (expected, actual))
        if all(_adds_spaces_after_special_tokens(reference, *each[1:]) for each in wrong):
            hint = ": it puts a space after each special token"
        yield Difference(
            f"{title} gives other ids than the reference's for {len(wrong)} of {len(names)} texts{hint}",
            f"In {name}: the tokens [{wanted}] expected, [{got}] here.",
        )


def _piece(reference: Any, token: int) -> str:
    """A token's text. Decoded alone, it could lose the space that it starts with."""
    anchor = reference("a", add_special_tokens=False).input_ids
    text = str(reference.decode([*anchor, token], clean_up_tokenization_spaces=False))[len(reference.decode(anchor)) :]
    return text or str(reference.convert_ids_to_tokens(token))


def _adds_spaces_after_special_tokens(reference: Any, expected: list[int], actual: list[int]) -> bool:
    special = {*reference.all_special_ids, *reference.added_tokens_decoder}
    with_spaces = "".join(_piece(reference, token) + " " * (token in special) for token in expected)
    return not special.isdisjoint(expected) and with_spaces == "".join(_piece(reference, token) for token in actual)


def _start_and_end(own: Tokenizer, encode: Callable[..., list[int]], reference: Any) -> Iterator[Difference]:
    if own.start_token is not None and reference.bos_token and own.start_token != reference.bos_token:
        yield Difference(f"the BOS token is {quoted(own.start_token)}, not {quoted(reference.bos_token)}")
    if own.may_be_resaved and hasattr(reference, "src_lang"):
        return  # the caller sets the language, and a copy only has the last one that was set
    # tokenizer_config.json can overrule tokenizer.json here, so either answer is the reference's.
    expected = [list(reference("a").input_ids), encode("a", add_special_tokens=True)]
    actual = own.encode("a", add_special_tokens=True)
    if actual not in expected and own.encode("a", add_special_tokens=False) == encode("a", add_special_tokens=False):
        wanted, got = (quoted(reference.decode(ids)) for ids in (expected[0], actual))
        yield Difference("its tokenizer adds other BOS or EOS tokens to a text", f"{wanted} expected, {got} here.")


def _added_tokens(own: Tokenizer, reference: Original, encode: Callable[..., list[int]], tokens: int) -> Finding:
    """Each must be found inside a text, as a chat template puts it there."""
    for token, added in reference.loaded.added_tokens_decoder.items():
        if token >= tokens:
            continue
        text = f"a{added.content}b"
        if token in encode(text, add_special_tokens=False) and token not in own.encode(text, add_special_tokens=False):
            return wrong(
                f"the added token {quoted(added.content)}", "is cut up like an ordinary word", "tokenizer", "audit"
            )
    return checked("the added tokens", "tokenizer")
