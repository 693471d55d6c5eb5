"""Quantizes an encoder's export with ONNX Runtime's own tools, in the ways that people do."""

import shutil

import numpy as np

STATIC = {
    "defaults": {},
    "products": {"op_types_to_quantize": ["MatMul"], "per_channel": True},
    "inputs of products": {
        "op_types_to_quantize": ["MatMul"],
        "per_channel": True,
        "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    },
}
BLOCKS = {
    "4 bits": {"block_size": 32, "is_symmetric": True},
    "4 bits, int8 products": {"block_size": 32, "is_symmetric": False, "accuracy_level": 4},
}


def quantized_export(source, destination, scheme, rows, **options):
    """`rows` has the ids of the texts to calibrate on. `options` go to the static quantizer."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Batches(quantization.CalibrationDataReader):
        def __init__(self):
            self.starts = iter(range(0, len(rows), 4))

        def get_next(self):
            if (start := next(self.starts, None)) is None:
                return None
            batch = rows[start : start + 4]
            ids = np.array([row + [0] * (max(map(len, batch)) - len(row)) for row in batch])
            return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": 0 * ids}

    file = shutil.copytree(source, destination) / "model.onnx"
    if scheme in STATIC:
        quantization.quantize_static(source / "model.onnx", file, Batches(), **STATIC[scheme], **options)
    else:
        quantizer = MatMulNBitsQuantizer(onnx.load(file), **BLOCKS[scheme])
        quantizer.process()
        quantizer.model.save_model_to_file(str(file))
    return destination
