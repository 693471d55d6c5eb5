"""Whether transformers has the packages that a quantized checkpoint needs."""

from transformers.quantizers import AutoHfQuantizer

from harness.support.errors import HarnessError
from harness.wire.failures import describe_error
from harness.wire.jobs import CheckQuantizer
from harness.wire.messages import Context


def run(context: Context, job: CheckQuantizer) -> None:
    method = job.config.get("quant_method", "bitsandbytes")
    if method == "mxfp4":
        return  # it is dequantized while loading
    try:
        AutoHfQuantizer.from_config(job.config, pre_quantized=True).validate_environment(device_map=None)
    except Exception as error:
        raise HarnessError(
            f"The reference is quantized with {method}, which transformers cannot load here. Name the model that it "
            f"was made from, or mend this: {describe_error(error)}"
        ) from error
