"""What a user would write: both libraries, one prompt at a time, tokens and logits compared."""

import sys
from pathlib import Path

import ctranslate2
import numpy as np
import torch
import transformers

name, converted, prompts = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
translator = ctranslate2.Translator(converted, compute_type="float32")

for prompt in Path(prompts).read_text().splitlines():
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=24, output_logits=True, return_dict_in_generate=True)
    source = [tokenizer.convert_ids_to_tokens(ids[0])]
    (actual,) = translator.translate_batch(
        source,
        beam_size=1,
        min_decoding_length=0,
        max_decoding_length=24,
        return_logits_vocab=True,
        return_end_token=True,
    )
    assert actual.hypotheses[0] == tokenizer.convert_ids_to_tokens(expected.sequences[0, 1:])
    assert np.allclose([np.array(step) for step in actual.logits[0]], torch.cat(expected.logits), atol=1e-3)
