"""`from_pretrained`, across transformers' versions, and with no silently missing tensor."""

from typing import Any

import transformers

from harness.reference import architecture
from harness.support import trust
from harness.support.errors import HarnessError

VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])


def from_pretrained(path: str, config: Any, dtype: Any, /, **options: Any) -> Any:
    options["dtype" if VERSION >= (4, 56) else "torch_dtype"] = dtype
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        options.setdefault("quantization_config", transformers.Mxfp4Config(dequantize=True))
    try:
        model, report = architecture.auto_class(config).from_pretrained(
            path, output_loading_info=True, **{"trust_remote_code": trust.remote_code} | options
        )
    except TypeError as error:
        if any(repr(name) in str(error) for name in options):
            raise HarnessError(f"transformers refuses an option of the `load` table: {error}.") from error
        raise
    # transformers would fill the gaps with random numbers, and only warn.
    if any(name.startswith("pooler.") for name in report["missing_keys"]):
        model.pooler = None
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise HarnessError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    return model
