"""transformers as a variant: whole or sharded, in any of its dtypes."""

import contextlib
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from harness.backends.capabilities import ImageInput, PipelineStage, SplitExperts
from harness.core.parallel import Parallel
from harness.engines.transformers import sharding
from harness.engines.transformers.artifact import STREAM
from harness.engines.transformers.layouts import without_dispatch
from harness.engines.transformers.stages import watching_stage
from harness.engines.transformers.weights import LoadedWeights
from harness.images.prompts import VISION, ImagePrompt, Seen
from harness.protocol import Load, Loaded, Unsupported
from harness.reference import architecture
from harness.reference.checkpoint import StoredCheckpoint
from harness.reference.checkpoint_files import weight_files
from harness.reference.experts import ModelExperts, expert_weights
from harness.reference.model import WholeModel, attach_own_head, load_streamed
from harness.reference.rounding import rounding_inputs
from harness.reference.vision.model import VisionModel
from harness.reference.vision.processor import Processor
from harness.support.dtypes import QUANTIZED
from harness.tokenizer import tokenizing
from harness.weights.schemes import scheme_in


class Transformers(WholeModel):
    def __init__(self, load: Load) -> None:
        folder, options = Path(load.path), dict(load.options)
        scheme, self._streams = scheme_in(folder), options.pop(STREAM, False)
        if load.ranks == 1:
            options = without_dispatch(options)
        if not scheme and all(file.suffix == ".safetensors" for file in weight_files(folder)):
            StoredCheckpoint(folder)  # which refuses packed matrices that no config describes
        self._rounds_inputs = load.dtype == QUANTIZED and bool(scheme and scheme.rounds_inputs)
        if self._rounds_inputs and load.ranks > 1:
            raise Unsupported("rounded activations are simulated only on one rank")
        super().__init__(replace(load, options=options, dtype="float32" if self._rounds_inputs else load.dtype))
        if why := attach_own_head(self.model, load.path, self.config):
            self.task.why_no_head = why
        self._declare_its_part(load)
        if getattr(self.config, VISION, None):
            self.capabilities = (*self.capabilities, ImageInput)
            self.see = self._see
        self._hooks = contextlib.ExitStack()
        if scheme and self._rounds_inputs:
            self._hooks.enter_context(rounding_inputs(self.model, LoadedWeights(folder).tensors))
            self._notes.append(f"Activations were rounded as {scheme.name} says, and multiplied in float32.")

    def _declare_its_part(self, load: Load) -> None:
        if load.parallel == Parallel.PIPELINE:
            self.capabilities = (*self.capabilities, PipelineStage)
            self.watching_stage = partial(watching_stage, self.model)
        has_stacks = load.parallel == Parallel.PIPELINE and expert_weights(architecture.skeleton(self.config))
        if has_stacks or (load.ranks > 1 and sharding.spreads_experts(self.model)):
            self.capabilities = (*self.capabilities, SplitExperts)
            self.split_experts = ModelExperts(self.model)

    def _see(self, prompt: ImagePrompt) -> Seen:
        if self._load.parallel == Parallel.PIPELINE:
            raise Unsupported("the harness does not send images through the stages of a pipeline")
        return self._vision.see(prompt)

    @cached_property
    def _vision(self) -> VisionModel:
        return VisionModel(self.model, Processor(self._load.path))

    def load_model(self, load: Load) -> Any:
        if load.ranks > 1:
            return sharding.load_sharded(load, self.config, self._device)
        return load_streamed(load, self.config, self._device) if self._streams else super().load_model(load)

    @staticmethod
    def lacks_cuda() -> str:
        return "" if torch.cuda.is_available() else f"torch {torch.__version__} finds no GPU"

    def describe(self) -> Loaded:
        share = sharding.share_of(self.model, self.config, self._load.rank)
        notes = []
        if self._load.shared_gpu and self._load.device == "cuda":
            notes.append("There are fewer GPUs than ranks, so ranks shared one, over gloo and not NCCL.")
        # A later stage of a pipeline has no embeddings.
        embeddings = None if architecture.takes_only_images(self.config) else self.model.get_input_embeddings()
        dtype = str(getattr(embeddings, "weight", self.model).dtype).removeprefix("torch.")
        loaded = Loaded(
            computed=QUANTIZED if self._rounds_inputs else dtype,
            modes=self.task.modes,
            concurrent=self._load.ranks == 1 and not self._streams,
            **asdict(share),
            settings=self.task.settings(),
            notes=[*notes, *self._notes],
        )
        return loaded if architecture.takes_only_images(self.config) else self._with_its_tokens(loaded)

    def _with_its_tokens(self, loaded: Loaded) -> Loaded:
        tokenizer = tokenizing.load_tokenizer(self._load.path)
        declared = tokenizing.declared_generation(self._load.path, self.config)
        special = {"end": tokenizer.eos_token_id, "bos": tokenizer.bos_token_id, "unk": tokenizer.unk_token_id}
        if self.config.is_encoder_decoder and not tokenizing.starts_from_the_language(tokenizer):
            special["start"] = architecture.start_id(declared, self.config)
        return replace(
            loaded,
            vocabulary=tokenizing.vocabulary_of(tokenizer),
            source_vocabulary=tokenizing.source_vocabulary_of(tokenizer),
            end_ids=tokenizing.end_ids_of(tokenizer, declared),
            special_ids={role: token for role, token in special.items() if token is not None},
        )

    def close(self) -> None:
        if self._load.ranks > 1:
            torch.distributed.barrier()  # a rank that leaves early would break the others' last collective
