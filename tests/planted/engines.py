"""Real engines with one fault in how they serve. The variant's `load.engine` names the engine."""

import threading
import time
from dataclasses import replace

import numpy as np

from harness import registry
from harness.backends import lookup
from harness.protocol import Encoding, Generation, Precision, Request, Unsupported


class Engine:
    """Sound: it only hands on."""

    def __init__(self, load):
        options = dict(load.options)
        self.load = load
        engine = registry.find(options.pop("engine", "transformers"))
        self.inner = lookup.find(registry.backend_name(engine))(
            replace(load, options=options, dtype=engine.precision_of(load.dtype))
        )

    def describe(self):
        return self.inner.describe()

    def logits(self, requests, mode):
        return list(self.inner.logits(requests, mode))

    def generate(self, prompts, search):
        return self.inner.generate(prompts, search)

    def encode(self, requests):
        return list(self.inner.encode(requests))

    def transcribe(self, requests, search):
        return self.inner.transcribe(requests, search)

    def detect_language(self, requests):
        return self.inner.detect_language(requests)

    def close(self):
        getattr(self.inner, "close", lambda: None)()


class LongPrefillIsOff(Engine):
    def __init__(self, load):
        super().__init__(replace(load, options={"engine": "ctranslate2"}))

    def logits(self, requests, mode):
        is_hit = mode == "prefill" and len(requests[0].prompt) > 100
        return [rows * (1.001 if is_hit else 1) for rows in super().logits(requests, mode)]


class NanPastTheProbes(Engine):
    def logits(self, requests, mode):
        return [rows * (np.nan if len(rows) > 200 else 1) for rows in super().logits(requests, mode)]


class IgnoresEndToken(Engine):
    def generate(self, prompts, search):
        return super().generate(prompts, replace(search, end_id=search.end_id or 300))


class IgnoresGivenEndToken(Engine):
    def generate(self, prompts, search):
        return super().generate(prompts, search if search.beams > 1 else replace(search, end_id=None))


class StopsOneShort(Engine):
    def generate(self, prompts, search):
        return super().generate(prompts, replace(search, max_new_tokens=search.max_new_tokens - 1))


class RunsOneOver(Engine):
    def generate(self, prompts, search):
        return super().generate(prompts, replace(search, max_new_tokens=search.max_new_tokens + 1))


class CutsRowsOfABatch(Engine):
    """Counts the length limit from the shortest prompt."""

    def generate(self, prompts, search):
        shortest = min(map(len, prompts))
        return [
            Generation(each.tokens[: max(1, search.max_new_tokens - len(prompt) + shortest)], each.score)
            for prompt, each in zip(prompts, super().generate(prompts, search), strict=True)
        ]


class PenalisesRepeats(Engine):
    def __init__(self, load):
        super().__init__(replace(load, decode={"repetition_penalty": 5.0}))

    def generate(self, prompts, search):
        return super().generate(prompts, replace(search, production=search.beams == 1))


class AnswersInPadding(Engine):
    def generate(self, prompts, search):
        return [Generation([0] * search.max_new_tokens, each.score) for each in super().generate(prompts, search)]


class AttendsToPadding(Engine):
    def logits(self, requests, mode):
        longest = max(len(request.prompt) for request in requests)
        return super().logits([Request([0] * (longest - len(x.prompt)) + x.prompt, x.target) for x in requests], mode)


class SortsRowsByLength(Engine):
    def generate(self, prompts, search):
        return super().generate(sorted(prompts, key=len), search)


class WrongWhenAlone(Engine):
    def logits(self, requests, mode):
        return [
            row * (1.01 if len(requests) == 1 and len(requests[0].prompt) < 64 else 1)
            for row in super().logits(requests, mode)
        ]


class TruncatesLongPrompts(Engine):
    def logits(self, requests, mode):
        return super().logits([Request(request.prompt[-128:], request.target) for request in requests], mode)


class PrefillDropsAToken(Engine):
    def logits(self, requests, mode):
        if mode == "prefill":
            requests = [Request(request.prompt[1:], request.target) for request in requests]
        return super().logits(requests, mode)


class SpoiltByALongRequest(Engine):
    left_over = ()

    def logits(self, requests, mode):
        if len(requests[0].prompt) > 100:
            self.left_over = requests[0].prompt[-1:]
        elif self.left_over:
            requests = [Request([*self.left_over, *x.prompt[1:]], x.target) for x in requests]
        return super().logits(requests, mode)


class SharesABufferBetweenThreads(Engine):
    def logits(self, requests, mode):
        self.buffer = requests
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)
        return super().logits(self.buffer, mode)


class BeamIsGreedy(Engine):
    def generate(self, prompts, search):
        if search.beams == 1:
            return super().generate(prompts, search)
        (each,) = super().generate(prompts, replace(search, beams=1))
        (logits,) = self.logits([Request(prompts[0], each.tokens)], self.describe().modes[0])
        scores = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
        return [Generation(each.tokens, scores[np.arange(len(scores)), each.tokens].sum())]


class BeamScoreIsAveraged(Engine):
    def generate(self, prompts, search):
        return [Generation(x.tokens, x.score and x.score / len(x.tokens)) for x in super().generate(prompts, search)]


class LosesTheLastOutputs(Engine):
    def logits(self, requests, mode):
        return [row[..., :-8] for row in super().logits(requests, mode)]


class RaisesInOneProbe(Engine):
    def generate(self, prompts, search):
        if search.beams > 1:
            raise RuntimeError("no beams today")
        return super().generate(prompts, search)


class FallsBackSilently(Engine):
    def __init__(self, load):
        super().__init__(replace(load, dtype="float32"))


class Babbles(Engine):
    def __init__(self, load):
        self.says = load.options["says"]
        super().__init__(replace(load, options={}))

    def generate(self, prompts, search):
        print(self.says)
        raise RuntimeError(self.says)


class WrongTargetLanguage(Engine):
    def __init__(self, load):
        super().__init__(replace(load, prefix=[load.prefix[0] + 1]))


class ForcesNoFirstToken(Engine):
    def __init__(self, load):
        super().__init__(replace(load, prefix=[]))


class IgnoresThePaddingMask(Engine):
    def encode(self, requests):
        longest = max(len(request.prompt) for request in requests)
        padded = [Request([*x.prompt, *[0] * (longest - len(x.prompt))], ()) for x in requests]
        padded = [
            replace(y, token_types=[*x.token_types, *[0] * longest][:longest])
            for x, y in zip(requests, padded, strict=True)
        ]
        return [
            Encoding(y.states[: len(x.prompt)], y.pooled) for x, y in zip(requests, super().encode(padded), strict=True)
        ]


class IgnoresTokenTypes(Engine):
    def encode(self, requests):
        return super().encode([Request(request.prompt, ()) for request in requests])


class WrongSpokenLanguage(Engine):
    """Takes the language whose id differs in its last bit."""

    def logits(self, requests, mode):
        return super().logits(
            [replace(x, prompt=[x.prompt[0], x.prompt[1] ^ 1, *x.prompt[2:]]) for x in requests], mode
        )


class DetectsTheLeastLikelyLanguage(Engine):
    def detect_language(self, requests):
        return [{token: 1 - share for token, share in each.items()} for each in super().detect_language(requests)]


class TimestampsRunLate(Engine):
    def transcribe(self, requests, search):
        first = 512 - 64
        return [
            Generation([t + 5 * (t >= first) for t in x.tokens], x.score) for x in super().transcribe(requests, search)
        ]


class LosesItsWay(Engine):
    """Right logits. It generates its second-best token once, and nonsense after it."""

    def generate(self, prompts, search):
        outputs = list(super().generate(prompts, search))
        if search.beams > 1 or search.end_id is not None or len(prompts) == 1:
            return outputs
        requests = [Request(prompt, output.tokens) for prompt, output in zip(prompts, outputs, strict=True)]
        logits = self.logits(requests, self.describe().modes[0])
        # At the batch's nearest tie, which any limit allows.
        _, row, step, second = min(
            (rows[step, order[0]] - rows[step, order[1]], row, step, int(order[1]))
            for row, rows in enumerate(logits)
            for step, order in enumerate(np.argsort(-rows[:8]))
            if order[1] not in self.load.end_ids
        )
        tokens = [*outputs[row].tokens[:step], second, *range(200, 200 + search.max_new_tokens)]
        outputs[row] = Generation(tokens[: search.max_new_tokens])
        return outputs


class TranscribesNonsenseAfterATie(Engine):
    def transcribe(self, requests, search):
        outputs = super().transcribe(requests, search)
        if search.beams > 1:
            return outputs
        # Odd ids are words that the seeded model does not suppress.
        return [Generation([*x.tokens[:12], *range(101, 301, 2)][: len(x.tokens)]) for x in outputs]


class AnswersOneBatch(Engine):
    answered = False

    def logits(self, requests, mode):
        if self.answered:
            raise Unsupported("no more")
        self.answered = True
        return super().logits(requests, mode)

    def generate(self, prompts, search):
        raise Unsupported("no more")


class StoredAsInt16(Engine):
    """A stored type that no golden has noise for."""

    def describe(self):
        return replace(super().describe(), stored=["int16"])


class NaNAndStoredAsInt16(StoredAsInt16):
    def logits(self, requests, mode):
        return [row * np.nan for row in super().logits(requests, mode)]


class RaisesInBeamsAndDrifts(RaisesInOneProbe):
    def logits(self, requests, mode):
        return [row * 1.01 for row in super().logits(requests, mode)]


class DriftsAndStopsShort(StopsOneShort):
    def logits(self, requests, mode):
        return [row * 1.01 for row in super().logits(requests, mode)]


def _misshapen(answer):
    if isinstance(answer, Generation):
        return Generation([list(answer.tokens)], answer.score)
    if isinstance(answer, Encoding):
        return Encoding(np.pad(answer.states, ((0, 0), (0, 1))), answer.pooled)
    if isinstance(answer, dict):
        return dict(sorted(answer.items(), key=lambda item: -item[1])[:2])
    return answer[:, None]


def _raise(error):
    raise error


SLIPS = {
    "raises": lambda answers: _raise(RuntimeError("planted")),
    "unsupported": lambda answers: _raise(Unsupported("planted")),
    "too few": lambda answers: answers[:-1],
    "too many": lambda answers: answers + answers[-1:],
    "misshapen": lambda answers: [_misshapen(answer) for answer in answers],
    "nothing": lambda answers: None,
}


class OneBadMethod(Engine):
    def __init__(self, load):
        options = dict(load.options)
        method, slip = options.pop("method"), SLIPS[options.pop("slip")]
        super().__init__(replace(load, options=options))
        sound = getattr(self, method)
        setattr(self, method, lambda *call: slip([sound()] if method == "describe" else list(sound(*call))))


class AnswersOneTooMany(Engine):
    def logits(self, requests, mode):
        return SLIPS["too many"](super().logits(requests, mode))


class ReusesItsBuffer(Engine):
    def logits(self, requests, mode):
        self.buffer = getattr(self, "buffer", np.zeros((8, 16, 512), np.float32))
        self.buffer[: len(requests)] = super().logits(requests, mode)
        return self.buffer[: len(requests)]


class SortsItsAnswers(Engine):
    def logits(self, requests, mode):
        return super().logits(sorted(requests, key=lambda request: len(request.prompt)), mode)


class EditsItsPrompts(Engine):
    def logits(self, requests, mode):
        answers = super().logits(requests, mode)
        requests[0].prompt.append(7)
        return answers


def four_bits(values):
    step = np.abs(values).max(axis=-1, keepdims=True) / 7
    return np.round(values / np.where(step > 0, step, 1)) * step


class Int4(Engine):
    """Brings a precision of its own, and rounds its linear layers' weights by it."""

    precisions = [
        Precision(
            name="int4",
            round_weights=lambda name, x: four_bits(x) if "proj.weight" in name else x,
            round_inputs=four_bits,
        )
    ]

    def __init__(self, load):
        import torch

        super().__init__(replace(load, dtype="float32", options={}))
        self.computed = "float32" if load.dtype == "float32" else "int4"
        for name, module in self.inner.model.named_modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.data = torch.tensor(
                    self.precisions[0].round_weights(f"{name}.weight", module.weight.numpy())
                )
                if self.computed == "int4":
                    module.register_forward_pre_hook(lambda _, inputs: torch.tensor(four_bits(inputs[0].numpy())))
        self.inner.model.model.norm.weight.data = self.inner.model.model.norm.weight.data * load.options.get("norm", 1)

    def describe(self):
        return replace(super().describe(), stored=["int4"], computed=self.computed)


class NoisyInInt8(Engine):
    """By more than a CPU without VNNI is, whose sums saturate."""

    def logits(self, requests, mode):
        return [row * (1 if self.load.dtype == "float32" else 1.5) for row in super().logits(requests, mode)]


class CannotCount(Engine):
    """Wrong only on a prompt of consecutive ids, which no built-in probe sends."""

    def generate(self, prompts, search):
        return super().generate([x[::-1] if len(x) > 6 and set(np.diff(x)) == {1} else x for x in prompts], search)
