"""What every task's recording starts from, and what it has to give."""

from typing import Any

from harness.backends import audio
from harness.backends.client import BackendClient
from harness.core.inputs import Inputs
from harness.golden.golden import Choices, Input, LengthLimit
from harness.golden.head import Head
from harness.images.prompts import VISION
from harness.reference.recording.inputs import InputBuilder
from harness.support.errors import HarnessError
from harness.tokenizer import tokenizing


class Recording:
    takes_audio = takes_pairs = False
    audio_shape: tuple[int, ...] = ()
    image_shape: tuple[int, ...] = ()
    image_scale: tuple[float, ...] = ()

    def __init__(self, path: str, config: Any, given: Inputs, *, seeded: bool) -> None:
        if given.audio and not self.takes_audio:
            raise HarnessError(f"A {config.model_type} model takes text, not audio. Give it prompts.")
        if given.own_prompts and self.takes_audio:
            raise HarnessError(f"A {config.model_type} model takes audio, not text. Give it audio files.")
        if not self.takes_pairs and any(isinstance(prompt, dict) for prompt in given.prompts):
            raise HarnessError(f"Only encoders take pairs of texts, and this is a {config.model_type} model.")
        self._config, self._given, self._path, self._seeded = config, given, path, seeded
        self.prompts: list[Input] = []  # those that are text, as ids
        self.prefix: list[int] = []
        self.start_id: int | None = None
        self.clips: dict[str, audio.Samples] = {}
        self.unreached: list[LengthLimit] = []
        self.choices: list[Choices] = []
        self._load_processing()
        self.set_up()

    def _load_processing(self) -> None:
        config = self._config
        if self._given.image_prompts and (self._seeded or not getattr(config, VISION, None)):
            raise HarnessError(
                f"A {'seeded' if self._seeded else config.model_type} model takes no images. Remove them."
            )
        self.tokenizer = tokenizing.load_tokenizer(self._path)
        self._declared = tokenizing.declared_generation(self._path, config)
        self.source = InputBuilder(config, self.tokenizer)
        self.vocabulary = tokenizing.vocabulary_of(self.tokenizer)

    @property
    def end_ids(self) -> list[int]:
        return tokenizing.end_ids_of(self.tokenizer, self._declared)

    def special_ids(self) -> dict[str, int]:
        special = {role: getattr(self.tokenizer, f"{role}_token_id") for role in ("pad", "unk", "bos")}
        if self.start_id is not None:
            special |= {"bos": None, "start": self.start_id}
        return {role: token for role, token in special.items() if token is not None}

    def set_up(self) -> None:
        """Whatever can be refused, or has to be known, before the weights are loaded."""

    def inputs(self, client: BackendClient) -> list[Input]:
        """The inputs to record, group by group."""
        raise NotImplementedError

    def head(self) -> Head | None:
        """What users put on top of the model, where the reference's files say that."""
        return None

    def width(self, outputs: int, inputs: list[Input]) -> int:
        return outputs

    def _text(self, *, new_tokens: int) -> list[Input]:
        given = self._given
        texts = [tokenizing.plain_text(prompt) for prompt in given.prompts]
        if self._seeded:
            # A seeded model knows no words, so each word stands for one id.
            rows = [[self.source.draw(word, 1)[0] for word in text.split()] for text in texts]
        else:
            rows = tokenizing.tokenize(self.tokenizer, given.prompts, given.source_language, given.target_language)
        return self.source.text(texts, rows, new_tokens)
