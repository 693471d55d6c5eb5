"""Whole recordings through the library that users run a Whisper engine with, which cuts its own windows."""

import re
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from harness.backends import audio
from harness.backends.capabilities import FrontEnd, Word
from harness.core.trace import ProbeRun
from harness.golden.golden import Entry, Golden
from harness.golden.text import as_text, is_byte_level

WINDOW_FRAMES = 3000  # 30 s, which such libraries take for granted
_FEATURE_ERROR = 1e-2  # sound features differ by under 1e-4, and those of another hop or window by over 0.1
_SLACK_SECONDS = 1.0
# Of the reference's words that the transcript has. Other windows and beams leave a sound model well above both.
_TOO_FEW, _FEW = 0.25, 0.7
_FEWEST_WORDS = 8  # to take a share of
_REPETITIVE = 2.4  # the ratio by which Whisper's own decoding takes a compressed text for a loop


def end_to_end(front: FrontEnd, golden: Golden, vocabulary: Sequence[str], tick: Callable[[], None]) -> ProbeRun:
    transcripts, remarks, byte_level = {}, [], is_byte_level(vocabulary)
    for name, windows in _recordings(golden):
        tick()
        samples = np.concatenate([audio.clip(window.clip, golden.clips) for window in windows])
        if error := _wrong_features(front, samples[: WINDOW_FRAMES * audio.HOP], golden.facts.audio_shape[0]):
            return ProbeRun(wrong=f"{front.name} {error}")
        codes = [vocabulary[token].strip("<|>") for token in windows[0].prompt[1:-1]] or ["", "transcribe"]
        words = front.transcribe(samples.astype(np.float32) / 32768, codes[0] or None, codes[1])
        if word := _out_of_time(words, len(samples) / audio.RATE):
            when = f"{word.start:g} to {word.end:g} s"
            return ProbeRun(wrong=f"{front.name} puts {word.text.strip()!r} of {name} at {when}")
        transcripts[name] = text = "".join(word.text for word in words).strip()
        heard = [as_text((vocabulary[x] for x in window.target[:-1]), byte_level=byte_level) for window in windows]
        expected = [word for each in heard for word in _words(each)]
        share = np.isin(expected, _words(text)).mean() if len(expected) >= _FEWEST_WORDS else 1
        if share < _FEW:
            dropped = f"{front.name}'s transcript of {name} has only {share:.0%} of the reference's words"
            if share < _TOO_FEW:
                return ProbeRun(wrong=dropped, transcripts=transcripts)
            remarks.append(f"{dropped}. Its defaults can make a fine-tune drop text: see outputs.csv.")
        if _compression(text) > _REPETITIVE >= _compression("".join(heard)):
            remarks.append(f"{front.name} repeats itself on {name}. Try condition_on_previous_text=False.")
    return ProbeRun(transcripts=transcripts, remarks=remarks)


def _recordings(golden: Golden) -> list[tuple[str, list[Entry]]]:
    found: list[tuple[str, list[Entry]]] = []
    for entry in golden.group("text"):
        if not entry.starts_at:
            found.append((entry.audio_file or entry.text, []))
        found[-1][1].append(entry)
    return found


def _wrong_features(front: FrontEnd, samples: audio.Samples, mels: int) -> str:
    actual = front.features(samples.astype(np.float32) / 32768)
    if len(actual) != mels:
        return f"computes {len(actual)} mels, and the model takes {mels}"
    frames = max(len(samples) // audio.HOP - 2, 0)  # the last ones depend on the padding
    expected = audio.log_mel(samples, mels, WINDOW_FRAMES)[:, :frames]
    if actual.shape[1] < frames or np.abs(actual[:, :frames] - expected).max(initial=0) > _FEATURE_ERROR:
        return "computes other features than Whisper's: check the folder's preprocessor_config.json"
    return ""


def _out_of_time(words: Sequence[Word], seconds: float) -> Word | None:
    # A window is padded to 30 s, and a model may write on into the silence.
    last = seconds + WINDOW_FRAMES * audio.HOP / audio.RATE
    return next((x for x in words if not (0 <= x.start <= x.end + _SLACK_SECONDS and x.end <= last)), None)


def _words(text: str) -> list[str]:
    """Scripts without spaces count by character."""
    return re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+", text.lower())


def _compression(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))
