"""How each kind of export is asked for its output. Batches are padded as its users pad them."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from harness.backends.batches import padded
from harness.backends.client import NO_HEAD, Inapplicable, Misshapen
from harness.engines.onnxruntime.artifact import ANSWER, PIXELS, STATES, head_outputs
from harness.engines.onnxruntime.layout import Layout
from harness.engines.onnxruntime.session import PAST, PRESENT, Arrays, Changes, GraphSession
from harness.engines.stepping import Step
from harness.golden.head import as_positions
from harness.golden.sketch import Floats
from harness.protocol import Encoding, Load, Request
from harness.support.files import read_table


class OnnxTask:
    def __init__(self, layout: Layout, load: Load, optimization: str, changes: Changes | None = None) -> None:
        session = partial(GraphSession, load=load, optimization=optimization, changes=changes)
        self._load, self.main = load, session(layout.main)
        config = layout.beside("config.json")
        self._padding = (read_table(config) if config else {}).get("pad_token_id") or 0
        self.encoder = session(layout.encoder) if layout.encoder else None
        self.later = session(layout.with_past) if layout.with_past else self.main
        self.modes = ("forward", "prefill") if self.later.has_past else ("forward",)

    def head(self, requests: Sequence[Request]) -> Iterable[Floats]:
        if not (names := head_outputs(self.main.outputs)):
            raise Inapplicable(NO_HEAD)
        outputs = self._encoded(requests)
        scores = _floats(np.stack([outputs[name] for name in names], axis=-1) if names == ANSWER else outputs[names[0]])
        return [x[: len(request.prompt)] if x.ndim == 2 else x for x, request in zip(scores, requests, strict=False)]

    def _encoded(self, requests: Sequence[Request]) -> Arrays:
        if PIXELS in self.main.inputs:
            return self._on_images(np.array([request.features for request in requests]))
        ids, mask = padded([request.prompt for request in requests])
        ids[mask == 0] = self._padding  # a decoder's classifier finds the last token by it
        types, _ = padded([request.token_types or [0] * len(request.prompt) for request in requests])
        return self.main.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": types, **_positions(mask)})

    def _on_images(self, pixels: np.ndarray) -> Arrays:
        """Many exports of image encoders take one image at a time."""
        batches = pixels[:, None] if self.main.inputs[PIXELS].shape[0] == 1 else [pixels]
        parts = [self.main.run({PIXELS: batch}) for batch in batches]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def encode(self, requests: Sequence[Request]) -> Iterable[Encoding]:
        if not (names := [name for name in STATES if name in self.main.outputs]):
            raise Inapplicable("the export gives only its head's output")
        outputs = self._encoded(requests)
        states, pooled = as_positions(outputs[names[0]]), outputs.get("pooler_output")
        if not np.array_equal(outputs[names[0]], outputs[names[-1]], equal_nan=True):
            raise Misshapen(f"its outputs {' and '.join(names)} should be the same, and are not")
        return [
            Encoding(
                _floats(states[row, : len(request.prompt)]), None if pooled is None else _floats(pooled[row]).ravel()
            )
            for row, request in enumerate(requests)
        ]

    def forward(self, requests: Sequence[Request]) -> Iterable[Floats]:
        raise NotImplementedError

    def prefill(self, prompts: Sequence[Sequence[int]], steps: int) -> tuple[Floats, Step]:
        given = self._start(prompts)
        outputs, past = self._pass(self.main, given, 0), Arrays()

        def step(tokens: Sequence[int]) -> Floats:
            nonlocal outputs
            given["input_ids"] = np.column_stack([given["input_ids"], tokens])
            given["attention_mask"] = np.column_stack([given["attention_mask"], np.ones(len(tokens), np.int64)])
            for name, values in outputs.items():
                # The encoder's keys and values are computed once. Later passes of a merged decoder give dummies.
                if name.startswith(PRESENT) and not (".encoder." in name and name.replace(PRESENT, PAST) in past):
                    past[name.replace(PRESENT, PAST)] = values
            cached = given["input_ids"].shape[1] - 1 if self.later.has_past else 0
            outputs = self._pass(self.later, given | past, cached)
            return _floats(outputs["logits"][:, -1])

        last = [np.flatnonzero(row)[-1] - len(row) for row in given["attention_mask"]]
        return _floats(outputs["logits"][range(len(last)), last]), step

    def _start(self, prompts: Sequence[Sequence[int]]) -> Arrays:
        """The decoder's inputs, before it has written anything."""
        raise NotImplementedError

    def _pass(self, session: GraphSession, given: Arrays, cached: int) -> Arrays:
        new = {"input_ids": given["input_ids"], **_positions(given["attention_mask"])}
        new["token_type_ids"] = np.zeros_like(given["input_ids"])
        known = {
            "use_cache_branch": np.array([cached > 0]),
            "cache_position": np.arange(cached, given["input_ids"].shape[1]),
            "decoder_attention_mask": given["attention_mask"],
        }
        return session.run(given | known | {name: values[:, cached:] for name, values in new.items()})


class OnnxDecoder(OnnxTask):
    def forward(self, requests: Sequence[Request]) -> Iterable[Floats]:
        given = self._start([[*request.prompt, *request.target[:-1]] for request in requests])
        logits = self._pass(self.main, given, 0)["logits"]
        if logits.shape[:2] != given["input_ids"].shape:
            raise Misshapen(
                f"logits of the shape {list(logits.shape)} came back for ids of {list(given['input_ids'].shape)}"
            )
        rows = (row[mask > 0] for row, mask in zip(logits, given["attention_mask"], strict=True))
        return [_floats(row[-len(request.target) :]) for request, row in zip(requests, rows, strict=True)]

    def _start(self, prompts: Sequence[Sequence[int]]) -> Arrays:
        # On the right, padding would hide a mask or positions that tracing has frozen.
        return dict(
            zip(("input_ids", "attention_mask"), padded(prompts, left=not self.main.pads_on_the_right), strict=True)
        )


class OnnxEncoderDecoder(OnnxTask):
    def forward(self, requests: Sequence[Request]) -> Iterable[Floats]:
        lead = self._lead
        ids, mask = padded([[*lead, *request.target[:-1]] for request in requests])
        given = self._start([request.prompt for request in requests]) | {"input_ids": ids, "attention_mask": mask}
        logits = self._pass(self.main, given, 0)["logits"]
        return [_floats(row[len(lead) - 1 :][: len(x.target)]) for x, row in zip(requests, logits, strict=True)]

    @property
    def _lead(self) -> list[int]:
        return [self._load.start_id or 0, *self._load.prefix]

    def _start(self, prompts: Sequence[Sequence[int]]) -> Arrays:
        assert self.encoder
        ids, mask = padded(prompts)
        states = self.encoder.run({"input_ids": ids, "attention_mask": mask})[self.encoder.outputs[0]]
        lead, whole = padded([self._lead] * len(prompts))
        encoded = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        return {"input_ids": lead, "attention_mask": whole, **encoded}


def _positions(mask: np.ndarray) -> Arrays:
    return {"position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0)}


def _floats(values: np.ndarray) -> Floats:
    return np.array(values, np.float32)


TASKS: dict[str, type[OnnxTask]] = {"encoder": OnnxTask, "decoder": OnnxDecoder, "encoder-decoder": OnnxEncoderDecoder}
