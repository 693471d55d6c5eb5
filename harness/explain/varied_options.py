"""Runs the reference with one value of its config changed at a time."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

from harness.backends.client import client_for
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.explain.observations import Varied
from harness.golden.golden import Golden
from harness.reference import architecture, rounded
from harness.reference.model import load_reference

# Config keys of training, other heads and modalities, token ids, and what `generate` or `forward` should return.
NOT_WORTH_VARYING = re.compile(
    "drop|^init|token_i|use_cache|^output_|return_dict|chunk_size_feed|summary_|^is_(encoder_)?decoder|^_|"
    "add_cross_attention|pretraining_tp|mm_tokens|^is_gated_act|scale_decoder_outputs|vocab_size|cross_attention_hidden|"
    "dtype|label|task_specific|model_type|_version|^mask_|spec_augment"
)
# What an engine that does not read an option is likely to have built in, beside the default.
_USUAL: dict[str, tuple[Any, ...]] = {
    "eps": (1e-5, 1e-6, 1e-12),
    "(^|_)act(_|ivation|$)": ("silu", "gelu", "gelu_new", "relu"),
    "window|softcap": (None,),
    "theta|_base$": (10_000.0,),
    "factor|pct|scal|multiplier": (1.0,),
}


def with_each_option_changed(
    context: Context, recorded: Golden, entries: list[str], rounding: Rounding | None
) -> list[Varied]:
    config = architecture.config_in(context.reference_path)
    values, shapes = config.to_dict(), _shapes(config)
    varied: list[Varied] = []
    for keys, given, other in _alternatives(values, type(config)().to_dict()):
        context.progress("explaining")
        changed = holder = copy.deepcopy(values)
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = other
        # A value that the model refuses, or that does not fit its weights, is not what the engine uses.
        with contextlib.suppress(Exception):
            if _shapes(candidate := type(config).from_dict(changed)).items() <= shapes.items():
                reference = load_reference(context, recorded.facts, config=candidate)
                client = client_for(reference, recorded)
                with rounded.applied(rounding, client.backend.model):
                    answers = client.by_group([recorded[name] for name in entries])
                    sketches = {entry.name: client.sketch(entry, rows).values for entry, rows in answers}
                varied.append(((".".join(keys), given, other), sketches))
                del client, reference
    return varied


def _alternatives(values: dict[str, Any], defaults: Any) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    defaults = defaults if isinstance(defaults, dict) else {}
    for key, value in values.items():
        if not isinstance(key, str) or NOT_WORTH_VARYING.search(key) or isinstance(value, list):
            continue
        if isinstance(value, dict):
            yield from (((key, *keys), *rest) for keys, *rest in _alternatives(value, defaults.get(key)))  # type: ignore[misc]
            others: list[Any] = [None] if key in defaults and defaults[key] is None else []
        elif isinstance(value, bool):
            others = [not value]
        else:
            others = [defaults[key]] if key in defaults else []
            others += [x for pattern, usual in _USUAL.items() if value and re.search(pattern, key) for x in usual]
        yield from (((key,), value, other) for other in dict.fromkeys(others) if other != value)


def _shapes(config: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in architecture.skeleton(config).state_dict().items()}
