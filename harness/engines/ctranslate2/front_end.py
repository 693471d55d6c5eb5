"""A Whisper folder through faster-whisper, with its own features, tokenizer, windows and defaults."""

import importlib.util
from pathlib import Path

import numpy as np

from harness.backends.capabilities import Word
from harness.core.failures import describe_error
from harness.engines.ctranslate2.tasks import ct2
from harness.engines.ctranslate2.whisper_folder import TOKENIZER
from harness.golden.sketch import Floats
from harness.protocol import Load, Unsupported
from harness.support.spelling import extra_command


class FasterWhisper:
    name = "faster-whisper"

    def __init__(self, load: Load) -> None:
        if not importlib.util.find_spec("faster_whisper"):
            raise Unsupported(f"it takes faster-whisper: {extra_command('faster-whisper')}")
        if ct2.__version__.startswith("3."):
            raise Unsupported("faster-whisper takes CTranslate2 4")
        import faster_whisper

        try:
            self._model = faster_whisper.WhisperModel(
                load.path, load.device, compute_type=load.dtype, cpu_threads=load.threads
            )
        except Exception as error:
            if Path(load.path, TOKENIZER).exists():
                raise
            raise Unsupported(f"faster-whisper cannot download the tokenizer: {describe_error(error)[:120]}") from error

    def features(self, sound: Floats) -> Floats:
        return np.asarray(self._model.feature_extractor(sound))

    def transcribe(self, sound: Floats, language: str | None, task: str) -> list[Word]:
        ct2.set_random_seed(0)  # it samples where a window's output looks poor
        segments, _ = self._model.transcribe(sound, language=language, task=task, word_timestamps=True)
        return [Word(word.word, word.start, word.end) for segment in segments for word in segment.words]
