"""Names the part of a fused or stacked tensor that some rows lie in."""

from collections.abc import Sequence
from typing import Any

from harness.weights.source import Tensor

_MOST_OUTSIDE = 0.25  # of the rows: slopes are taken over stretches, which may straddle two parts


def part_name(tensor: Tensor, rows: Sequence[int], config: Any) -> str:
    """The name is empty where the rows are spread over all of the tensor."""
    name, count, first, last = tensor.name, tensor.rows, rows[0], rows[-1]
    if ".experts." in name and not name.endswith(".weight"):
        if len(rows) == 2:
            return f"experts {first} and {last}"
        return f"expert {first}" if first == last else f"experts {first} to {last}" if last - first < count - 1 else ""
    span = f"row {first}" if first == last else f"rows {first} to {last}"
    for part, (start, end) in _parts(name, count, config).items():
        if sum(not start <= row < end for row in rows) <= _MOST_OUTSIDE * len(rows):
            return f"{part} ({span})"
    return span if last - first < 0.9 * count else ""


def _parts(name: str, count: int, config: Any) -> dict[str, tuple[int, int]]:
    if "gate_up_proj" in name:
        return {"the gate": (0, count // 2), "the up projection": (count // 2, count)}
    if "qkv_proj" in name or "c_attn" in name:
        heads = getattr(config, "num_attention_heads", 1)
        groups = getattr(config, "num_key_value_heads", None) or heads
        keys, values = (count * before // (heads + 2 * groups) for before in (heads, heads + groups))
        return {"the queries": (0, keys), "the keys": (keys, values), "the values": (values, count)}
    return {}
