"""transformers as a variant: whole or sharded, in any of its dtypes."""

from typing import Any

import torch

from harness.engines.transformers import sharding
from harness.protocol import Load, Loaded
from harness.reference import architecture
from harness.reference.model import WholeModel
from harness.tokenizer import tokenizing


class Transformers(WholeModel):
    def load_model(self, load: Load) -> Any:
        return sharding.load_sharded(load, self.config, self._device) if load.ranks > 1 else super().load_model(load)

    @staticmethod
    def lacks_cuda() -> str:
        return "" if torch.cuda.is_available() else f"torch {torch.__version__} finds no GPU"

    def describe(self) -> Loaded:
        share = sharding.share_of(self.model, self.config)
        notes = []
        if self._load.shared_gpu and self._load.device == "cuda":
            notes.append("There are fewer GPUs than ranks, so ranks shared one, over gloo and not NCCL.")
        tokenizer = tokenizing.load_tokenizer(self._load.path)
        declared = tokenizing.declared_generation(self._load.path, self.config)
        special = {"end": tokenizer.eos_token_id, "bos": tokenizer.bos_token_id, "unk": tokenizer.unk_token_id}
        if self.config.is_encoder_decoder and not tokenizing.starts_from_the_language(tokenizer):
            special["start"] = architecture.start_id(declared, self.config)
        return Loaded(
            computed=str(self.model.get_input_embeddings().weight.dtype).removeprefix("torch."),
            modes=self.task.modes,
            concurrent=self._load.ranks == 1,
            rank_bytes=share.rank_bytes,
            whole_bytes=share.whole_bytes,
            split_layers=share.split_layers,
            vocabulary=tokenizing.vocabulary_of(tokenizer),
            source_vocabulary=tokenizing.source_vocabulary_of(tokenizer),
            end_ids=tokenizing.end_ids_of(tokenizer, declared),
            special_ids={role: token for role, token in special.items() if token is not None},
            settings=self.task.settings(),
            notes=[*notes, *self._notes],
        )

    def close(self) -> None:
        if self._load.ranks > 1:
            torch.distributed.barrier()  # a rank that leaves early would break the others' last collective
