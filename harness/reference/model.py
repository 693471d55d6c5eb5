"""A whole transformers model behind the backends' methods."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from harness.backends.capabilities import TorchModules
from harness.core.step import Context
from harness.golden.golden import Facts
from harness.golden.head import HEAD_MODULE
from harness.protocol import Load, Unsupported
from harness.reference import architecture, half_merges
from harness.reference.checkpoint import StoredCheckpoint
from harness.reference.experts import expert_weights
from harness.reference.head import HeadModule, read_head
from harness.reference.products import skip_padding, use_fast_products
from harness.reference.streamed import without_allocator_warm_up
from harness.reference.tasks import TASKS
from harness.support import cuda, trust
from harness.support.dtypes import dtype_name
from harness.support.errors import HarnessError
from harness.weights.schemes import known_scheme

VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])
_WORTH_FAST_PRODUCTS = 50_000_000  # parameters
_DTYPES = ("float32", "float16", "bfloat16")


def device_for(context: Context) -> str:
    return "cuda" if context.device == "cuda" and torch.cuda.is_available() else "cpu"


def load_reference(
    context: Context, facts: Facts, dtype: str = "float32", *, lazily: bool = False, **options: Any
) -> "WholeModel":
    """`lazily` is for a step to which weights in memory bring no speed. A large reference is then streamed."""
    assert context.reference, "the step was started without the reference"
    path, streamed = context.reference.path, context.reference.streamed or (lazily and context.reference.loads_lazily)
    options["attn_implementation"] = "eager"  # sdpa drops Gemma 2's soft-cap
    if streamed and not context.reference.streamed and VERSION >= (5, 0):
        options["experts_implementation"] = None  # transformers' choice, as there is room for all experts' inputs
    load = Load(**facts.for_loading(), path=path, dtype=dtype, device=device_for(context), threads=context.threads)
    reference = (StreamedModel if streamed else WholeModel)(replace(load, options=options))
    half_merges.attach(Path(path), reference.model)
    if load.device == "cpu" and reference.model.num_parameters() >= _WORTH_FAST_PRODUCTS:
        use_fast_products(reference.model, list(expert_weights(reference.model)))
        if facts.task == "decoder" and not streamed:
            skip_padding(reference.model)
    for stack in reference.model.modules() if streamed else ():
        for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
            layer.register_forward_pre_hook(lambda *_: context.progress(""))  # one pass can outlast the timeout
    if facts.head_outputs:
        attach_head(reference.model, path, facts.head)
    return reference


def attach_head(model: Any, path: str, kind: str) -> None:
    """Gives an encoder the classifier or the pooling that its own folder has. Raises `Unsupported`."""
    if head := read_head(path, kind):
        first = next(model.parameters())
        model.add_module(HEAD_MODULE, HeadModule(head).to(first.device, first.dtype).requires_grad_(False))


def from_pretrained(path: str, config: Any, dtype: Any, /, **options: Any) -> Any:
    """Loads alike under each version of transformers, and refuses a checkpoint that lacks a tensor."""
    model_class = architecture.auto_class(config)
    source: str | None = path
    if "state_dict" in options:
        model_class, source = type(architecture.skeleton(config)), None
    options["dtype" if VERSION >= (4, 56) else "torch_dtype"] = dtype
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        options.setdefault("quantization_config", transformers.Mxfp4Config(dequantize=True))
    try:
        model, report = model_class.from_pretrained(
            source, output_loading_info=True, **{"trust_remote_code": trust.remote_code} | options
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
    model.unexpected_keys = sorted(report["unexpected_keys"])
    return model


def from_tensors(folder: Path, config: Any, dtype: str, tensors: dict[str, Any], /, **options: Any) -> Any:
    """Takes a checkpoint's tensors, streamed or dequantized."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config() if hasattr(config, "get_text_config") else config):
        vars(part).pop("quantization_config", None)
    tensors = _with_experts_stacked(tensors) if config.model_type.startswith("granitemoe") else tensors
    model = from_pretrained(str(folder), config, getattr(torch, dtype), **options, config=config, state_dict=tensors)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _with_experts_stacked(tensors: dict[str, Any]) -> dict[str, Any]:
    """llm-compressor saves each expert's matrices apart. transformers stacks those of other families, not Granite's."""
    tensors, first = dict(tensors), ".0.down_proj.weight"
    for experts in [name.removesuffix(first) for name in tensors if name.endswith(f".experts{first}")]:
        count = sum(name.startswith(f"{experts}.") and name.endswith(".down_proj.weight") for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{number}.{kind}_proj.weight") for number in range(count)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], dim=1), f"{experts}.down_proj": down}
    return tensors


def load_whole(path: str, config: Any, dtype: Any, /, **options: Any) -> Any:
    """On a GPU transformers would keep FP8 and others quantized, so the schemes that we know are dequantized first."""
    if not known_scheme(Path(path)):
        return from_pretrained(path, config, dtype, **options)
    tensors, name = StoredCheckpoint(Path(path)).dequantized(dtype), str(dtype).removeprefix("torch.")
    return from_tensors(Path(path), options.pop("config", config), name, tensors, **options)


class WholeModel:
    def __init__(self, load: Load) -> None:
        if load.dtype not in _DTYPES:
            raise Unsupported(f"transformers does not compute in {dtype_name(load.dtype)}")
        torch.set_num_threads(load.threads)
        torch.set_grad_enabled(False)
        # TF32 would give float32 the noise of float16.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._load = load
        self._device = torch.device("cuda", cuda.local_rank()) if load.device == "cuda" else torch.device("cpu")
        self.config = architecture.as_an_embedder(architecture.config_in(load.path), load.task == "encoder")
        self._notes = _fix_alibi(self.config)
        self.model = self.load_model(load).eval().requires_grad_(False)  # for every thread
        self.task = TASKS[load.task](self.model, load, self._device)
        self.capabilities: tuple[type, ...] = (TorchModules, *self.task.capabilities)

    def load_model(self, load: Load) -> Any:
        options = dict(load.options)
        if load.device == "cuda":
            options.setdefault("device_map", {"": self._device.index})
        return load_whole(load.path, self.config, getattr(torch, load.dtype), **options)

    def __getattr__(self, name: str) -> Any:
        """The methods that probes call are the task's."""
        return getattr(self.task, name)


class StreamedModel(WholeModel):
    def load_model(self, load: Load) -> Any:
        return load_streamed(load, self.config, self._device)


def load_streamed(load: Load, config: Any, device: Any) -> Any:
    """The same model, whose matrices stay in their files."""
    options = dict(load.options) | ({"device_map": {"": device.index}} if load.device == "cuda" else {})
    if VERSION >= (5, 0):
        options.setdefault("experts_implementation", "eager")  # it takes one expert at a time
    tensors, config = StoredCheckpoint(Path(load.path)).streamed(), options.pop("config", config)
    with without_allocator_warm_up():
        model = from_tensors(Path(load.path), config, load.dtype, tensors, **options)
    if load.task == "decoder":
        skip_padding(model)
    return model


def _fix_alibi(config: Any) -> list[str]:
    """transformers rounds Falcon's ALiBi to bfloat16 even in float32, which moves logits by up to a nat."""
    if config.model_type != "falcon" or not config.alibi:
        return []
    from transformers.models.bloom import modeling_bloom
    from transformers.models.falcon import modeling_falcon

    modeling_falcon.build_alibi_tensor = modeling_bloom.build_alibi_tensor
    return ["ALiBi was computed in float32, where transformers itself rounds it to bfloat16."]


def attach_own_head(model: Any, path: str, config: Any) -> str:
    """As `attach_head`, for a checkpoint under test. Returns why its head cannot be run, if it cannot."""
    if architecture.task_of(config) != "encoder":
        return ""
    if (kind := architecture.head_of(config)) and getattr(config, "quantization_config", None):
        return "the head of a quantized classifier is not run"
    try:
        attach_head(model, path, kind)
    except Unsupported as error:
        return str(error)
    return ""
