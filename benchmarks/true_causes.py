"""What a right account of each planted fault says, as patterns for `benchmarks.causes`."""

import re
from dataclasses import dataclass

import gguf

from tests.planted.catalogue import FAULTS

WEIGHTS = "The weights are wrong"
GENERATION = "lies in its generation loop"


@dataclass(frozen=True)
class Truth:
    right: str  # names the setting, the tensor or the module; or, for a fault of serving, what goes wrong
    also: str = "(?!)"  # another cause that is true too


def tensor(name: str, module: str, pattern: str = "(?!)") -> Truth:
    """A pattern of damage other than the given one is a wrong cause."""
    return Truth(f"{name}|{module}", rf"{WEIGHTS}: \S*({name})\S* {pattern}")


def fine_tune() -> Truth:
    return Truth("another checkpoint|other weights", "first module that differs|fault lies in the")


def truth_of_an_item(item: str) -> Truth:
    """For a tensor, a key or a file that was changed at random in a finished artifact."""
    layer = re.search(r"(?:blk\.|layer_|\bh\.)(\d+)", item)
    place = f"of layer {layer[1]}" if layer else "the embedding|the norm|the head|a norm"
    stem, _, kind = item.rpartition(".")
    # A result names a tensor as the reference does.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 8).mapping
    right = "|".join(map(re.escape, [item, *(f"{x}.{kind}" for x, (_, stored) in names.items() if stored == stem)]))
    if item.startswith("llama."):
        return Truth(right, "the (attention|norm) of layer 0|rope_theta|rms_norm_eps")
    return Truth(right, f"{place}|{WEIGHTS}|wrong token")


IN_GENERATION = [x.name for x in FAULTS if x.backend and x.probe in ("greedy", "stopping", "beam", "timestamps")]
ROPE = "the attention of layer 0"
FEED_FORWARD = "the feed-forward of layer {}".format
IN_PART = r"has (one wrong value|\d+ (wrong|zeroed) (row|value))"
NO_LAYER = r"layers\.1\.\S+ is missing"
SHIFTED = "has its rows shifted by 1"
TRUTHS = {
    "a NaN weight": tensor(r"block\.0\.layer\.1\.DenseReluDense\.wo|encoder/layer_0/ffn/linear_1", "(?!)", IN_PART),
    "one weight off by 0.01": tensor(r"layers\.1\.mlp\.down_proj", FEED_FORWARD(1), IN_PART),
    "a matrix transposed": tensor(r"layers\.1\.self_attn\.o_proj", "the attention of layer 1", "is transposed"),
    "a matrix scaled by 1.001": tensor(r"layers\.1\.mlp\.up_proj", FEED_FORWARD(1), "is scaled by 1.001"),
    "a row zeroed": tensor(r"layers\.1\.mlp\.gate_proj", FEED_FORWARD(1), "has 1 zeroed row"),
    "gate and up swapped": tensor(r"layers\.1\.mlp\.(gate|up)_proj", FEED_FORWARD(1), "(is missing|has the values)"),
    "a bias dropped": tensor(r"h\.1\.mlp\.c_proj\.bias", FEED_FORWARD(1), "(has only the value 0|is missing)"),
    "a norm's weight left at 1": tensor(r"encoder\.final_layer_norm", "one of its norms", "has only the value 1"),
    "eight output rows shifted": tensor("lm_head", "the head|among ids 4?[03]\\d+ to 4\\d+", "has 8 wrong rows"),
    "positions off by one": tensor("wpe", "the embedding", SHIFTED),
    "late positions wrong": tensor("wpe", "the embedding", IN_PART),
    "the farthest bucket wrong": tensor("relative_attention_bias", "the attention of encoder layer 0", IN_PART),
    "float32 that went through float16": Truth("float16", "first module that differs|fault lies in the"),
    "logits scaled": tensor("lm_head", "the head|multiplied by 0.125", "is scaled by 0.125"),
    "RoPE base ten times too large": Truth(f"rope_theta|rotary_base|freq_base|{ROPE}"),
    "RoPE base 1% off": Truth(f"rope_theta|rotary_base|freq_base|{ROPE}"),
    "RoPE scaled": Truth(f"rope_scaling|rotary_scaling|rope\\.scaling|{ROPE}"),
    "norm epsilon 1e-5 for 1e-6": Truth("rms_norm_eps|epsilon|the norm|a norm"),
    "exact GELU for tanh": Truth(f"activation|{FEED_FORWARD(0)}"),
    "ReLU for GELU": Truth(f"activation|{FEED_FORWARD(0)}"),
    "the last layer missing": Truth(
        r"num_hidden_layers|block_count|layers\.1\.\S+ is missing|of layer 1", r"layers\.1\.\S+ is missing"
    ),
    "two heads for four": Truth("n_head|num_heads|head_count|the attention of layer 0"),
    "relative distance halved": Truth("relative_attention_max_distance|the attention of encoder layer 0"),
    "two rare tokens swapped": Truth("500", "tokenizer's files|2 (wrong )?tokens"),
    "the vocabulary shifted": Truth("vocabulary"),
    "a token respelled": Truth(r"\b77\b", "tokenizer's files|1 (wrong )?token"),
    "the wrong end token": Truth("eos_token|EOS token|end-of-", "tokenizer's files"),
    "the wrong start token": Truth("decoder_start_token|start token|starts the decoder", "the decoder embedding"),
    "the wrong unknown token": Truth("unk_token|unknown token"),
    "the last outputs lost": Truth(r"\b504\b"),
    "the end token ignored": Truth("EOS token"),
    "a given end token ignored": Truth("EOS token"),
    "one token short": Truth("stop(s|ped) after|too early|limit"),
    "one token over": Truth("past|too late|limit"),
    "a repetition penalty left on": Truth("repetition_penalty|penal"),
    "answers in padding": Truth("<pad>|padding"),
    "beam search is greedy": Truth("[Bb]eam search"),
    "beam scores averaged": Truth("[Bb]eam.*score|score.*beam"),
    "rows of a batch cut short": Truth("stop(s|ped) after|too early|cut short"),
    "padding attended to": Truth("padding"),
    "rows out of order": Truth("order|another row"),
    "wrong only when alone": Truth("only for a request that is alone", "multiplied by 1.01"),
    "long prompts cut silently": Truth("last 128 tokens|length of 1[2-4]\\d tokens|cuts"),
    "prefill drops a token": Truth("first token|only when a prompt is prefilled"),
    "spoilt by a long request": Truth("after another, long request"),
    "threads share a buffer": Truth("at the same time", "another (row|request)"),
    "the first heads' position bias": Truth(r"relative_attention_bias|block\.0\.layer\.0\.SelfAttention"),
    "a lost reduction": Truth(r"encoder\.block\.1\.layer\.1\.DenseReluDense"),
    "a mean for a sum": Truth(r"decoder\.block\.0\.layer\.0\.SelfAttention"),
    "reduced in float16": Truth(r"encoder\.block\.0\.layer\.0\.SelfAttention|float16"),
    "a duplicated shard": Truth(r"decoder\.block\.1\.layer\.2\.DenseReluDense\.wi_0"),
    "one rank astray": Truth("lm_head"),
    "a bias added on each rank": Truth(r"layers\.0\.self_attn\.o_proj"),
    "not sharded at all": Truth("not (split|sharded)|whole model|none of its"),
    "the wrong target language": Truth("language|first token|prefix"),
    "no forced first token": Truth("language|first token|prefix"),
    "the source's padding attended to": Truth("padding"),
    "BART's positions shifted": tensor(r"decoder\.embed_positions", "the decoder embedding", SHIFTED),
    "the base translator for its fine-tune": fine_tune(),
    "the padding mask ignored": Truth("padding"),
    "token types ignored": Truth("token types"),
    "BERT's positions shifted": tensor("position_embeddings", "the embedding", SHIFTED),
    "the pooler's bias dropped": tensor("pooler.dense.bias", "(?!)", "(has only the value 0|is missing)"),
    "the base encoder for its fine-tune": fine_tune(),
    "BERT's GELU approximated": Truth(f"hidden_act|activation|{FEED_FORWARD(0)}"),
    "the wrong language token": Truth("language"),
    "the wrong language detected": Truth("language"),
    "timestamps late": Truth("timestamp"),
    "Whisper's positions shifted": tensor(r"encoder\.embed_positions", "encoder's embedding", SHIFTED),
    "the base Whisper for its fine-tune": fine_tune(),
    "no tokens suppressed": Truth("suppress"),
    "a language missing": Truth("lang_ids"),
    "other alignment heads": Truth("alignment_heads"),
    "another mel count": Truth("feature_size"),
    "another tokenizer.json": Truth(r"tokenizer\.json"),
    "nonsense after a tie": Truth(GENERATION),
    "a translator's nonsense after a tie": Truth(GENERATION),
    "a transcript that turns to nonsense": Truth(GENERATION),
    "one answer too many": Truth("got more answers"),
    "two source tokens swapped": Truth("300", "2 (wrong )?tokens"),
    "a NaN in a row that no probe reads": tensor("wpe|position_encodings", "(?!)", IN_PART),
    "the base chat model for its fine-tune": fine_tune(),
}
# llama-server's flags. {template} is the reference's, after a BOS token.
SERVER_TRUTHS = {
    "--rope-freq-base 9000": Truth("RoPE base of (9,0|8,9)"),
    "--rope-freq-base 100000": Truth("RoPE base of (100,|99,)"),
    "--rope-freq-scale 0.98": Truth(r"divides its positions by 1\.02"),
    "--rope-scaling linear --rope-scale 4": Truth("divides its positions by 4"),
    "--rope-scaling yarn --rope-scale 2": Truth("YaRN"),
    "-fa on -ctk q4_0 -ctv q4_0": Truth("cache in Q4_0"),
    "-fa on -ctk q8_0 -ctv q8_0": Truth("cache in Q8_0"),
    "-fa on -ctk q5_1 -ctv q5_1": Truth("cache in Q5_1"),
    "-fa off -ctk q4_1": Truth("in Q4_1"),
    "--repeat-penalty 1.1": Truth("repetition penalty|repeat_penalty"),
    "--presence-penalty 0.5": Truth("presence"),
    "--frequency-penalty 0.3": Truth("frequency"),
    "--ignore-eos": Truth("EOS token|ignore_eos"),
    "--chat-template llama2": Truth("template"),
    "--chat-template-file {template}": Truth("BOS"),
    "--override-kv tokenizer.ggml.add_bos_token=bool:true": Truth("BOS"),
    "--override-kv tokenizer.ggml.pre=str:gpt-2": Truth("pre-tokenizer|tokenizer|split"),
    "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.001": Truth("epsilon|rms_norm_eps"),
}
