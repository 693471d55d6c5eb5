"""A comparison that shares no code with the harness: both libraries, the same ids, whole logits."""

import json
import tempfile
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch
import transformers

STEPS = 40  # past a miniature's window
ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert")


def largest_error(reference: str, converted: str, length: int) -> float:
    """The largest difference in log-probability over the last steps of one sequence, in nats."""
    config = transformers.AutoConfig.from_pretrained(reference)
    tokenizer = transformers.AutoTokenizer.from_pretrained(reference)
    ids = np.random.default_rng(0).integers(8, len(tokenizer) - 1, length + STEPS).tolist()
    tokens = tokenizer.convert_ids_to_tokens(ids)
    if config.model_type in ENCODERS:
        return _largest_state_error(reference, converted, ids[:length])
    two_sided = config.is_encoder_decoder
    model_class = transformers.AutoModelForSeq2SeqLM if two_sided else transformers.AutoModelForCausalLM
    model = model_class.from_pretrained(reference, attn_implementation="eager")
    with torch.no_grad():
        if two_sided:
            target = torch.tensor([[config.decoder_start_token_id, *ids[length:-1]]])
            expected = model(torch.tensor([ids[:length]]), decoder_input_ids=target, use_cache=False).logits[0]
        else:
            expected = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0, -STEPS:]

    options = {"beam_size": 1, "return_logits_vocab": True, "end_token": []}
    if two_sided:
        lengths = {"min_decoding_length": 0, "max_decoding_length": STEPS}
        engine = ctranslate2.Translator(converted, compute_type="float32")
        starts = json.loads(Path(converted, "config.json").read_text())["decoder_start_token"]
        prefix = ([] if starts else tokenizer.convert_ids_to_tokens([config.decoder_start_token_id])) + tokens[length:]
        runs = [engine.translate_batch([tokens[:length]], [prefix], **lengths, **options)[0]]
    else:
        engine = ctranslate2.Generator(converted, compute_type="float32")
        rows = [tokens[:-1], tokens[:length]]
        runs = [
            engine.generate_batch(rows[:1], max_length=len(rows[0]), **options)[0],
            engine.generate_batch(rows, max_length=1, include_prompt_in_result=False, **options)[0],
        ]
    errors = []
    for run in runs:
        actual = torch.tensor(np.array([np.array(step) for step in run.logits[0]])[-STEPS:])
        wanted = expected[:, : actual.shape[1]]
        errors.append(float((actual.log_softmax(-1) - wanted.log_softmax(-1)).abs().max()))
    return max(errors)


def transformers_runs(values: dict[str, Any]) -> bool:
    """Whether transformers alone builds this config's model and decodes with it. If so, the harness must too."""
    ids = torch.arange(8, 16)[None]
    with tempfile.TemporaryDirectory() as folder:
        # A default padding id can lie outside a miniature's vocabulary.
        Path(folder, "config.json").write_text(json.dumps(values | {"pad_token_id": 0}))
        try:
            config = transformers.AutoConfig.from_pretrained(folder)
            if config.model_type in ENCODERS:
                transformers.AutoModel.from_config(config)(ids)
            elif config.is_encoder_decoder:
                model = transformers.AutoModelForSeq2SeqLM.from_config(config)
                model.generate(ids, max_new_tokens=2, decoder_start_token_id=0)
            else:
                transformers.AutoModelForCausalLM.from_config(config).generate(ids, max_new_tokens=2)
        except Exception:
            return False
    return True


def _largest_state_error(reference: str, converted: str, ids: list[int]) -> float:
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(reference)(torch.tensor([ids])).last_hidden_state
    actual = ctranslate2.Encoder(converted, compute_type="float32").forward_batch([ids]).last_hidden_state
    return float(np.abs(np.array(actual) - expected.numpy()).max())
