"""Seeded models that take images, each with its family's real processor, saved as such models are published."""

import json
from pathlib import Path

from tests.families import FAMILIES
from tests.helpers import made_once, run_with_torch
from tests.models import SMOLLM2

SIGLIP = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
SIGLIP |= {"image_size": 64, "patch_size": 16, "layer_norm_eps": 1e-6}
QWEN = {"hidden_size": 64, "intermediate_size": 128, "depth": 4, "num_heads": 2, "out_hidden_size": 64}
TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
QWEN_TOKENS = {f"{role}_token_id": f"<|{name}|>" for role, name in {"image": "image_pad", "video": "video_pad"}.items()}
QWEN_TOKENS |= {f"vision_{side}_token_id": f"<|vision_{side}|>" for side in ("start", "end")}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_PIXELS = CLIP | {"image_processor_type": "Qwen2VLImageProcessor", "merge_size": 2, "temporal_patch_size": 2}


def _rope(sections, **more):
    return TEXT | {"rope_theta": 1e6, "rope_scaling": {"rope_type": "default", "mrope_section": sections, **more}}


# By family: its config, with tokens in the place of their ids; what its template writes for an image; its other
# tokens; and its processor's settings.
VISION_FAMILIES = {
    "idefics3": (
        {
            "text_config": TEXT | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
            "vision_config": SIGLIP,
            "scale_factor": 2,
        }
        | {"image_token_id": "<image>"},
        "<image>",
        ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
        HALVES
        | {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor", "resample": 1}
        | {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}, "image_seq_len": 4},
    ),
    "gemma3": (
        {"text_config": FAMILIES["gemma3_text"] | TEXT | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}}
        | {"vision_config": SIGLIP | {"image_size": 128, "vision_use_head": False}, "mm_tokens_per_image": 4}
        | {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
        | {"image_token_index": "<image_soft_token>"},
        "<start_of_image>",
        [],
        HALVES
        | {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor", "resample": 2}
        | {"size": {"height": 128, "width": 128}, "image_seq_length": 4},
    ),
    "qwen2_5_vl": (
        {"text_config": _rope([4, 6, 6]), "vision_config": QWEN | {"fullatt_block_indexes": [1, 3], "patch_size": 14}}
        | QWEN_TOKENS,
        QWEN_IMAGE,
        [],
        QWEN_PIXELS
        | {"processor_class": "Qwen2_5_VLProcessor", "patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056},
    ),
    "qwen3_vl": (
        {"text_config": _rope([6, 5, 5], mrope_interleaved=True)}
        | {"vision_config": QWEN | {"deepstack_visual_indexes": [0], "patch_size": 16, "num_position_embeddings": 64}}
        | QWEN_TOKENS,
        QWEN_IMAGE,
        [],
        QWEN_PIXELS
        | HALVES
        | {"processor_class": "Qwen3VLProcessor", "patch_size": 16}
        | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    ),
    "mistral3": (
        {"text_config": TEXT | {"model_type": "mistral", "sliding_window": None}, "image_token_index": "[IMG]"}
        | {
            "vision_config": SIGLIP
            | {
                "model_type": "pixtral",
                "head_dim": 32,
                "image_size": 1540,
                "patch_size": 14,
                "hidden_act": "silu",
                "layer_norm_eps": 1e-5,
            }
        },
        "[IMG]",
        ["[IMG_BREAK]", "[IMG_END]"],
        CLIP
        | {"image_processor_type": "PixtralImageProcessor", "processor_class": "PixtralProcessor", "resample": 3}
        | {"size": {"longest_edge": 1540}, "patch_size": 14, "spatial_merge_size": 2},
    ),
}
# As SmolVLM's, it writes a space after the role unless an image comes first.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}:"
    "{% if message.content is string %}{{ ' ' + message.content }}{% else %}"
    "{{ '' if message.content[0].type == 'image' else ' ' }}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
_WRITE = f"""
import pathlib, sys, {__name__}
{__name__}.write_vision_model(pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
"""


def vision_model(pool, family, seed=0):
    """Its folder, which is shared: copy it before editing."""
    return made_once(f"{family}-{seed}", lambda folder: run_with_torch(pool, _WRITE, folder, family, seed))


def write_vision_model(folder, family, seed=0):
    import torch
    import transformers
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    config, image, tokens, processor = VISION_FAMILIES[family]
    source = snapshot_download(**SMOLLM2, local_files_only=True, allow_patterns="token*.json")
    named = {key: token for key, token in config.items() if isinstance(token, str)}
    roles = {key.removesuffix("_index"): token for key, token in named.items()} if family == "gemma3" else {}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(Path(source, "tokenizer.json")), eos_token="<|im_end|>", pad_token="<|im_end|>",
        bos_token="<|im_start|>", extra_special_tokens=roles,
    )  # fmt: skip
    tokenizer.add_tokens([*named.values(), *tokens], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", image)
    tokenizer.save_pretrained(folder)
    for name in ("preprocessor_config.json", "processor_config.json"):
        is_of_whole = name.startswith("processor")
        of_whole = ("processor_class", "image_seq_len", "image_seq_length", "patch_size", "spatial_merge_size")
        own = {key: x for key, x in processor.items() if key in of_whole or not is_of_whole}
        (folder / name).write_text(json.dumps(own))

    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = config | {key: tokenizer.convert_tokens_to_ids(token) for key, token in named.items()}
    config["text_config"] = config["text_config"] | ends | {"vocab_size": len(tokenizer)}
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **config))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Matrices keep their input's size, so that each part bears on the answer.
            if weight.ndim > 1:
                weight.normal_(0, 0.3 if "embed_tokens" in name or "pos" in name else weight[0].numel() ** -0.5)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    if family == "gemma3":  # transformers 5 saves its tower under other names than it was published with
        tensors = load_file(file := folder / "model.safetensors")
        renamed = {
            name.replace("vision_tower.", "vision_tower.vision_model."): x.clone() for name, x in tensors.items()
        }
        save_file(renamed, file, {"format": "pt"})
