"""Merges a PEFT adapter into its base model."""

from pathlib import Path

import peft
import transformers

from harness.reference import architecture
from harness.reference.checkpoint import read_tensors
from harness.support.errors import HarnessError
from harness.wire.failures import describe_error


def merge(base: Path, adapter: Path, destination: Path) -> None:
    """Merges the adapter in the base's own dtype, as `merge_and_unload` does for its users."""
    config = architecture.config_in(str(base))
    own = getattr(transformers, (config.architectures or [""])[0], None) or architecture.auto_class(config)
    try:
        model = peft.PeftModel.from_pretrained(own.from_pretrained(base, torch_dtype="auto"), adapter)
        loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
        merged = model.merge_and_unload()
    except Exception as error:
        raise HarnessError(f"The adapter cannot be merged into its base. {describe_error(error)}") from error
    saved = read_tensors(adapter.glob("adapter_model.*"))
    # peft only warns, and would leave the base as it was.
    if unused := sorted(saved.keys() - loaded.keys()):
        reason = f"{len(unused)} tensors have no place, such as {unused[0]}"
        raise HarnessError(f"The adapter does not fit its base: {reason}.")
    merged.save_pretrained(destination)
