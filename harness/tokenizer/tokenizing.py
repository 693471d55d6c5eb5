"""Turns prompts into ids as production would: through the chat template, and with language tokens."""

from typing import Any

import transformers

from harness.core.failures import describe_error
from harness.core.inputs import Conversation, Prompt
from harness.support import trust
from harness.support.errors import HarnessError
from harness.tokenizer.conversations import text_of, unread_options, write


def load_tokenizer(path: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust.remote_code)
    except Exception as error:
        raise HarnessError(f"The tokenizer does not load. {describe_error(error)}") from error
    # transformers 5 makes up an empty tokenizer where the files are missing.
    if len(tokenizer) - len(tokenizer.get_added_vocab()) < 32:
        raise HarnessError(
            f"{path} has no tokenizer. Name the model whose tokenizer it uses, with --tokenizer or `tokenizer`."
        )
    return tokenizer


def vocabulary_of(tokenizer: Any) -> list[str]:
    """The tokens of the model's output, in the order of their ids."""
    return _in_order(tokenizer.target_encoder if _has_two_vocabularies(tokenizer) else tokenizer.get_vocab())


def source_vocabulary_of(tokenizer: Any) -> list[str]:
    """The tokens of the model's input. The list is empty where one vocabulary serves both sides."""
    return _in_order(tokenizer.get_vocab()) if _has_two_vocabularies(tokenizer) else []


def declared_generation(path: str, config: Any) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(path)
    except OSError:
        return config


def end_ids_of(tokenizer: Any, generation: Any) -> list[int]:
    declared = getattr(generation, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return list(dict.fromkeys(token for token in ids if token is not None))


def starts_from_the_language(tokenizer: Any) -> bool:
    return type(tokenizer).__name__.startswith("MBartTokenizer")  # mBART-25


def _has_two_vocabularies(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "separate_vocabs", False))


def _in_order(ids: dict[str, int]) -> list[str]:
    return sorted(ids, key=ids.__getitem__)


def plain_text(prompt: Prompt) -> str:
    if isinstance(prompt, dict):
        return "\n".join(prompt.values())
    return prompt if isinstance(prompt, str) else "\n".join(f"{x['role']}: {text_of(x)}" for x in prompt.messages)


def tokenize(tokenizer: Any, prompts: list[Prompt], source: str | None, target: str | None) -> list[list[int]]:
    if source:
        language_id(tokenizer, source)
        tokenizer.src_lang = source
    # A Marian model with several target languages takes the one that is wanted in its source.
    lead = f">>{target}<< " if target and names_target_in_source(tokenizer, target) else ""
    return [_ids(tokenizer, lead + prompt if isinstance(prompt, str) else prompt) for prompt in prompts]


def token_types(tokenizer: Any, pair: dict[str, str]) -> list[int]:
    return list(tokenizer(**pair, return_token_type_ids=True).token_type_ids)


def _ids(tokenizer: Any, prompt: Prompt) -> list[int]:
    if isinstance(prompt, Conversation):
        return _chat(tokenizer, prompt)
    return list((tokenizer(prompt) if isinstance(prompt, str) else tokenizer(**prompt)).input_ids)


def names_target_in_source(tokenizer: Any, language: str) -> bool:
    return f">>{language}<<" in tokenizer.get_vocab()


def language_id(tokenizer: Any, language: str) -> int:
    special = tokenizer.get_added_vocab() | getattr(tokenizer, "lang_code_to_id", {})
    for spelling in (language, f"<|{language}|>"):
        if spelling in special:
            return int(special[spelling])
    close = [name for name in special if name.strip("<|_").lower().startswith(language[:2].lower())][:5]
    hint = f"Did you mean {' or '.join(close)}?" if close else "Remove it if the model has no language tokens."
    raise HarnessError(f"The tokenizer has no language {language!r}. {hint}")


def _chat(tokenizer: Any, conversation: Conversation) -> list[int]:
    if not getattr(tokenizer, "chat_template", None):
        raise HarnessError("A prompt is given as messages, but the model has no chat template. Give plain text.")
    for name in unread_options(tokenizer, conversation):
        raise HarnessError(f"A prompt has `{name}`, which the model's chat template does not read. Remove it.")
    try:
        text = write(tokenizer, conversation)
    except Exception as error:
        raise HarnessError(f"The chat template refuses a prompt. {describe_error(error)}") from error
    return list(tokenizer(text, add_special_tokens=False).input_ids)
