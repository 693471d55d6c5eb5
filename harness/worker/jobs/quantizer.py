"""Whether transformers has the packages that a quantized checkpoint needs."""

from typing import Any

from transformers.quantizers import AutoHfQuantizer

from harness.errors import HarnessError
from harness.worker.job import Context, describe_error


def run(context: Context, *, config: dict[str, Any]) -> None:
    method = config.get("quant_method", "bitsandbytes")
    if method == "mxfp4":
        return  # it is dequantized while loading
    try:
        AutoHfQuantizer.from_config(config, pre_quantized=True).validate_environment(device_map=None)
    except Exception as error:
        raise HarnessError(
            f"The reference is quantized with {method}, which transformers cannot load here. Name the model that it "
            f"was made from, or mend this: {describe_error(error)}"
        ) from error
