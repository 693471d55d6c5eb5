"""Records a golden: the float32 reference, and how far each precision's rounding moves it."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import transformers

from harness.errors import HarnessError
from harness.protocol import Load, Request, Search
from harness.trace.golden import FLOAT16_MAX, Beam, Entry, Facts, Golden, Provenance, save_golden
from harness.trace.noise import SATURATED, Noise, fold, measure_noise, stored_only
from harness.trace.sketch import Floats, log_sum_exp, sketch, top_ids, vocabulary_digests
from harness.worker import architecture, rounding
from harness.worker.backends.transformers import Transformers, cuda_is_usable, vocabulary_of
from harness.worker.batches import batches
from harness.worker.inputs import Input, Inputs
from harness.worker.job import Context, describe_error, imported_versions

BEAMS = 3
BEAM_STEPS = 4
BEAM_ENTRIES = 2
BEAM_TRIES = 8
HALVES = ("bfloat16", "float16")


def run(
    context: Context,
    *,
    path: str,
    seeded: bool,
    inputs: dict[str, Any],
    provenance: dict[str, Any],
    host_memory: int | None,
) -> None:
    """`host_memory` is given where the weights may not fit, and have to be spread or offloaded."""
    recorder = Recorder(context, path, host_memory)
    recorder.record_reference(seeded=seeded, **inputs)
    recorder.record_noise()
    golden = Golden(
        facts=recorder.facts,
        provenance=Provenance(**provenance, versions=imported_versions(), device=recorder.device),
        entries=recorder.entries,
        noise=recorder.noise,
        beams=recorder.beams,
    )
    save_golden(golden, context.folder / "golden.safetensors")


class Recorder:
    """Holds one copy of the weights at a time: each rounding spoils it, and it is loaded again."""

    facts: Facts

    def __init__(self, context: Context, path: str, host_memory: int | None) -> None:
        self._context, self._path, self._host_memory = context, path, host_memory
        self._config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        self._loaded: Transformers | None = None
        self._end_ids: list[int] = []
        self.device = "cuda" if context.device == "cuda" and cuda_is_usable() else "cpu"
        self.entries: list[Entry] = []
        self.beams: list[Beam] = []
        self.noise: dict[str, Noise] = {}

    def record_reference(self, *, seeded: bool, prompts: list[str], max_new_tokens: int, long_cap: int) -> None:
        tokenizer = self._tokenizer()
        self._end_ids = self._find_end_ids(tokenizer)
        self._load("float32")
        outputs = self._backend.output_width
        source = Inputs(self._config, tokenizer, outputs)
        text = source.text(prompts, max_new_tokens, seeded=seeded)
        long, unreached = source.long(long_cap)
        for batch in batches(text, outputs):
            self._context.progress("recording the reference's output")
            generated = self._backend.generate([x.prompt for x in batch], Search(max_new_tokens=max_new_tokens))
            for item, generation in zip(batch, generated, strict=True):
                item.target = list(generation.tokens)
        # Rows past the tokenizer's last token are padding, which engines trim or extend as they like.
        vocabulary = vocabulary_of(tokenizer)
        width = min(outputs, max(len(vocabulary), *(max(item.target) + 1 for item in text)))

        with rounding.watching_activations(self._backend.model) as largest:
            self.entries = [_entry(x, logits, width) for x, logits in self._logits(text + source.random() + long)]
        self.beams = self._telling_beams(self.entries[: min(BEAM_TRIES, len(text))], max_new_tokens)
        peak = max(largest, key=lambda name: largest[name])
        special = {role: getattr(tokenizer, f"{role}_token_id") for role in ("pad", "unk", "bos")}
        if self._config.is_encoder_decoder:
            special |= {"bos": None, "start": self._backend.start_id}
        self.facts = Facts(
            task=architecture.task_of(self._config),
            width=width,
            embedding_width=self._backend.model.get_input_embeddings().weight.shape[1],
            vocabulary=vocabulary_digests(vocabulary, min(width, len(vocabulary))),
            tokens=min(width, len(vocabulary)),
            end_ids=self._end_ids,
            special_ids={role: token for role, token in special.items() if token is not None},
            max_new_tokens=max_new_tokens,
            largest_activation=largest[peak],
            largest_activation_at=peak,
            unreached=unreached,
        )

    def record_noise(self) -> None:
        with rounding.float32_jitter(self._backend.model):
            self._measure("float32")
        for dtype in HALVES:
            with rounding.stored_as(self._backend.model, dtype):
                differences = self._measure(stored_only(dtype))
            for entry, difference in zip(self.entries, differences, strict=True):
                entry.shifts[dtype] = fold(difference)
            self._load("float32")
        with rounding.stored_as(self._backend.model, "int8"):
            self._measure(stored_only("int8"))
        for name in ("int8_float32", SATURATED):
            with rounding.int8_products(self._backend.model, saturating=name == SATURATED):
                self._measure(name)
        for dtype in HALVES:
            if dtype == "float16" and self.facts.largest_activation > FLOAT16_MAX:
                continue
            self._load(dtype)
            with rounding.wide_products(self._backend.model):
                self._measure(dtype)
                with rounding.int8_products(self._backend.model):
                    self._measure(f"int8_{dtype}")
        if "bfloat16" in self.noise:
            # Overflow is a fault, not noise. float16 keeps three more bits than bfloat16.
            self.noise.setdefault("float16", self.noise["bfloat16"].scaled(1 / 8))
        if "int8_float32" in self.noise:
            self.noise.setdefault("int8_float16", self.noise["int8_float32"])

    @property
    def _backend(self) -> Transformers:
        assert self._loaded
        return self._loaded

    def _load(self, dtype: str) -> None:
        self._context.progress(f"loading in {dtype}")
        self._loaded = None
        gc.collect()  # accelerate's hooks make cycles
        # sdpa drops Gemma 2's soft-cap.
        options: dict[str, Any] = {"attn_implementation": "eager"}
        if self._host_memory is not None:
            options |= Transformers.spreading(self.device, self._host_memory, self._context.folder / "offload")
        load = Load(
            path=self._path,
            task=architecture.task_of(self._config),
            dtype=dtype,
            device=self.device,
            threads=self._context.threads,
            end_ids=self._end_ids,
            options=options,
        )
        self._loaded = Transformers(load)

    def _tokenizer(self) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._path, trust_remote_code=False)
        except Exception as error:
            raise HarnessError(f"The reference's tokenizer does not load. {describe_error(error)}") from error
        # transformers 5 makes up an empty tokenizer where the files are missing.
        if len(tokenizer) - len(tokenizer.get_added_vocab()) < 32:
            raise HarnessError(f"{self._path} has no tokenizer. Save it there with `save_pretrained`.")
        return tokenizer

    def _find_end_ids(self, tokenizer: Any) -> list[int]:
        try:
            declared = transformers.GenerationConfig.from_pretrained(self._path).eos_token_id
        except OSError:
            declared = getattr(self._config, "eos_token_id", None)
        ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return list(dict.fromkeys(token for token in ids if token is not None))

    def _logits(self, items: list[Any]) -> Iterator[tuple[Any, Floats]]:
        # Long inputs run alone: some kinds of RoPE change with the longest row of the batch.
        groups = [[x for x in items if x.group == group] for group in ("text", "random")]
        width = self._backend.output_width
        for batch in [b for g in groups for b in batches(g, width)] + [[x] for x in items if x.group == "long"]:
            self._context.progress("recording")
            requests = [Request(item.prompt, item.target) for item in batch]
            yield from zip(batch, self._backend.logits(requests, "forward"), strict=True)

    def _measure(self, name: str) -> list[Floats]:
        differences = [
            sketch(logits, ids=entry.ids, forced=entry.target, width=self.facts.width).values - entry.sketch.values
            for entry, logits in self._logits(self.entries)
        ]
        if all(np.isfinite(difference).all() for difference in differences):
            self.noise[name] = measure_noise(differences, [entry.group for entry in self.entries])
        return differences

    def _telling_beams(self, entries: list[Entry], max_new_tokens: int) -> list[Beam]:
        """Prefers prompts on which the beams beat the greedy path: elsewhere no search at all would pass."""
        telling: list[Beam] = []
        others: list[Beam] = []
        for entry in entries:
            if len(telling) < BEAM_ENTRIES:
                beam = self._search(entry, max_new_tokens)
                greedy = all(a == b for a, b in zip(beam.tokens, entry.target, strict=False))
                (others if greedy else telling).append(beam)
        return (telling + others)[:BEAM_ENTRIES]

    def _search(self, entry: Entry, max_new_tokens: int) -> Beam:
        beams: list[tuple[float, list[int]]] = [(0.0, [])]
        margin, best_case = np.inf, np.full(entry.ids.max() + 1, -np.inf)
        for _ in range(min(BEAM_STEPS, max_new_tokens)):
            requests = [Request(entry.prompt, [*tokens, 0]) for _, tokens in beams]
            rows = [logits[-1].astype(np.float64) for logits in self._backend.logits(requests, "forward")]
            best_case = np.max([best_case, *(row[: len(best_case)] - row.max() for row in rows)], axis=0)
            candidates = [
                (score + float(row[token]) - log_sum_exp(row), [*tokens, int(token)])
                for (score, tokens), row in zip(beams, rows, strict=True)
                for token in top_ids(row[None], len(row))[0, : BEAMS + 1]
            ]
            candidates.sort(reverse=True)
            beams, margin = candidates[:BEAMS], min(margin, candidates[BEAMS - 1][0] - candidates[BEAMS][0])
        (score, tokens), end_id = beams[0], int(best_case.argmin())
        return Beam(entry=entry.name, beams=BEAMS, end_id=end_id, tokens=tokens, score=score, margin=float(margin))


def _entry(item: Input, logits: Floats, width: int) -> Entry:
    if not np.isfinite(logits[:, :width]).all():
        raise HarnessError(f"The reference itself gives non-finite logits for {item.name}. Check its weights.")
    ids = top_ids(logits, width)
    inside = [log_sum_exp(row[:width]) - log_sum_exp(row) if len(row) > width else 0.0 for row in logits.astype(float)]
    taken = replace(sketch(logits, ids=ids, forced=item.target, width=width), top=ids[:, 0])
    return Entry(**vars(item), ids=ids, sketch=taken, inside=np.array(inside))
