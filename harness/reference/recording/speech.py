"""Whisper: the transcript with and without timestamps, and the language."""

import math
from dataclasses import replace

from harness.backends import audio
from harness.backends.client import BackendClient
from harness.golden.golden import Choices, Input
from harness.reference.recording.common import Recording
from harness.support.errors import HarnessError
from harness.support.messages import SETTING, Message
from harness.tokenizer import tokenizing

# Each input costs a pass of the encoder over 30 s, so there are few, with longer targets.
RANDOM_TARGETS = {audio.REVERSED: 24, audio.DELAYED: 40}
LONG_TARGET = 136
RIVALS = 8


class SpeechRecording(Recording):
    takes_audio = True

    def set_up(self) -> None:
        given, config = self._given, self._config
        self.audio_shape = (config.num_mel_bins, 2 * config.max_source_positions)
        self._most = config.max_target_positions // 2  # the other half is for the text so far
        if given.max_new_tokens > self._most:
            raise HarnessError(
                Message(
                    f"This model writes at most {self._most} tokens a window. Lower ", SETTING["max_new_tokens"], "."
                )
            )
        if given.target_language not in (None, "en"):
            raise HarnessError(
                Message(
                    "Whisper translates only into English. Set ", SETTING["target_language"], ' to "en", or remove it.'
                )
            )
        built_in = Input(name="clip 1", group="text", prompt=[], clip=audio.BUILT_IN, text="the built-in clip")
        self._windows = [] if given.audio else [built_in]
        size = self.audio_shape[1] * audio.HOP
        for path in given.audio:
            samples = audio.read_audio(path)
            for start in range(0, len(samples), size):
                self.clips[name := f"clip {len(self.clips) + 1}"] = samples[start : start + size]
                seconds = start / audio.RATE
                window = replace(built_in, name=name, clip=name, audio_file=path.name, starts_at=seconds)
                self._windows.append(replace(window, text=f"{path.name}, from {seconds:g} s"))

    def inputs(self, client: BackendClient) -> list[Input]:
        text = [self._transcribed(client, window) for window in self._windows]

        def drawn(name: str, group: str, clip: str, length: int) -> Input:
            target = self.source.draw(f"{name}/target", min(length, self._most))
            return Input(name=name, group=group, prompt=text[0].prompt, target=target, clip=clip)

        random = [drawn(f"random {n}", "random", *each) for n, each in enumerate(RANDOM_TARGETS.items(), 1)]
        length = self._given.long_cap - len(text[0].prompt) if self._given.reaches_cap else LONG_TARGET
        return [*text, *random, drawn(f"long {length}", "long", audio.BUILT_IN, length)]

    def _transcribed(self, client: BackendClient, window: Input) -> Input:
        client.tick()
        speech, named = client.backend.task, self.tokenizer.convert_tokens_to_ids
        prompt = [named("<|startoftranscript|>")]
        if speech.languages:
            (shares,) = speech.detect_language([client.request(window)])
            best, *others = sorted(shares, key=shares.get, reverse=True)[:RIVALS]
            rivals = {str(token): math.log(shares[best] / shares[token]) for token in others if shares[token]}
            choices = Choices(probe="language", entry=window.name, prompt=[*prompt], tokens=[best], rivals=[rivals])
            self.choices.append(replace(choices, score=math.log(shares[best])))
            given = None if self._seeded else self._given.source_language
            prompt.append(tokenizing.language_id(self.tokenizer, given) if given else best)
            prompt.append(named("<|translate|>" if self._given.target_language else "<|transcribe|>"))
        for probe, start in (("timestamps", prompt), ("greedy", [*prompt, named("<|notimestamps|>")])):
            window = replace(window, prompt=start)
            tokens, steps = speech.choose(client.request(window), self._given.max_new_tokens, RIVALS)
            self.choices.append(Choices(probe=probe, entry=window.name, prompt=start, tokens=tokens, rivals=steps))
        return replace(window, target=tokens)
