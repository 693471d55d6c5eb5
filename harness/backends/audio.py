"""Audio as Whisper takes it. A cell makes its own features, so that it needs no transformers."""

import wave
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.golden.sketch import Floats
from harness.support.errors import HarnessError

Samples = NDArray[np.int16]

RATE = 16_000
HOP = 160
MOST_SECONDS = 600
# Goldens name these clips and do not hold them, so they may never change.
BUILT_IN, REVERSED, DELAYED = "built-in", "built-in, reversed", "built-in, delayed"

_WINDOW = 400


def read_audio(path: Path) -> Samples:
    """Mono, at 16 kHz and in 16 bits, which a golden can keep exactly."""
    import soundfile
    import soxr

    try:
        if (seconds := soundfile.info(path).duration) > MOST_SECONDS:
            raise HarnessError(f"{path} lasts {seconds:,.0f} s; the limit is {MOST_SECONDS}. Take an excerpt.")
        samples, rate = soundfile.read(path, always_2d=True)
    except soundfile.SoundFileError as error:
        raise HarnessError(f"{path} cannot be read as audio. Save it as WAV, FLAC or MP3.") from error
    if not len(samples):
        raise HarnessError(f"{path} holds no sound.")
    scaled = soxr.resample(samples.mean(axis=1), rate, RATE) * 32768
    return np.asarray(np.clip(np.round(scaled), -32768, 32767), np.int16)


def clip(name: str, recorded: Mapping[str, Samples]) -> Samples:
    if name in recorded:
        return recorded[name]
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    return {BUILT_IN: samples, REVERSED: samples[::-1], DELAYED: np.pad(samples // 4, (RATE // 2, 0))}[name]


def log_mel(samples: Samples, mels: int, frames: int) -> Floats:
    """[mels, frames], padded with silence."""
    sound = np.zeros(frames * HOP)
    sound[: len(samples)] = samples[: len(sound)] / 32768
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(sound, _WINDOW // 2, "reflect"), _WINDOW)[::HOP]
    power = np.abs(np.fft.rfft(windows[:frames] * np.hanning(_WINDOW + 1)[:-1])) ** 2
    decades = np.log10(np.maximum(_filters(mels) @ power.T, 1e-10))
    return np.asarray((np.maximum(decades, decades.max() - 8) + 4) / 4, np.float32)


def _filters(mels: int) -> Floats:
    """Triangles of equal area on Slaney's scale: linear up to 1 kHz, which is mel 15, then logarithmic."""
    step = np.log(6.4) / 27
    scale = np.linspace(0, 15 + np.log(RATE / 2000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp((scale - 15) * step))
    hertz = np.fft.rfftfreq(_WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in corners])
