"""Asks the real libraries, with nothing of the harness between, what a target does on short and long inputs."""

import json
import pickle
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np

from harness.core.failures import StepFailed
from tests.servers import running

ASK = f"import sys, {__name__}; {__name__}.write_behaviour(*sys.argv[1:])"
MOVED = 1e-3  # in logits; float32's own noise is a hundred times less
LONG = 1500  # tokens, which is past every probe of a default check
TEXTS = ["Hello , world . It isn 't 12345", " two  spaces\n\nGrüße 你好 🙂", "a<|im_end|>b", "word " * LONG]
CHATS = [
    [{"role": "user", "content": "Hi"}],
    [{"role": "system", "content": " Be BRIEF. "}, {"role": "user", "content": "text " * 3000}],
    [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}"} for n in range(151)],
]


def ids_of(length):
    return np.random.default_rng(length).integers(5, 500, length).tolist()


def moved(before, after, by=MOVED):
    """The names of the observations that differ. A library that refuses the target has moved them all."""

    def differs(first, second):
        if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.shape == second.shape:
            return not np.abs(first.astype(float) - second.astype(float)).max() <= by  # JSON has null for NaN
        return isinstance(first, np.ndarray) or first != second

    return [name for name in before if differs(before[name], after.get(name))]


def behaviour(script, library, folder, scratch):
    if library == "llama.cpp":
        return of_llama_server(Path(folder, "model.gguf"))
    try:
        script(ASK, library, folder, file := scratch / "behaviour.pickle")
    except StepFailed as error:  # the library has crashed
        return {"refused": str(error)}
    return pickle.loads(file.read_bytes())


def write_behaviour(library, folder, file):
    try:
        seen = {"transformers": of_transformers, "ctranslate2": of_ctranslate2, "onnxruntime": of_onnx}[library](folder)
    except Exception as error:
        seen = {"refused": repr(error)}
    Path(file).write_bytes(pickle.dumps(seen))


def of_tokenizer(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXTS).input_ids
    seen = {"ids": ids, "cut": tokenizer(TEXTS, truncation=True).input_ids, "text": tokenizer.batch_decode(ids)}
    seen["tokens"] = tokenizer.convert_ids_to_tokens(range(tokenizer.vocab_size))
    if tokenizer.chat_template:
        seen["chats"] = [tokenizer.apply_chat_template(x, add_generation_prompt=True, tokenize=False) for x in CHATS]
    return seen


def of_transformers(folder):
    import torch
    import transformers

    config, seen = transformers.AutoConfig.from_pretrained(folder), of_tokenizer(folder)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, "AutoModel" if config.model_type == "bert" else kind)
    torch.manual_seed(0)
    model = model.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for length in (12, LONG if config.model_type == "llama" else 300):
        inputs = {"input_ids": (ids := torch.tensor([ids_of(length)])), "attention_mask": torch.ones_like(ids)}
        output = model(**inputs, **{"decoder_input_ids": ids[:, :4]} if config.is_encoder_decoder else {})
        seen[f"logits {length}"] = output.get("logits", output.get("last_hidden_state"))[0, -4:].detach().numpy()
        if model.can_generate():
            torch.manual_seed(0)
            generated = model.generate(**inputs, max_new_tokens=24)
            seen[f"generated {length}"] = getattr(generated, "sequences", generated).tolist()
    return seen


def of_ctranslate2(folder):
    import ctranslate2

    is_translator = Path(folder, "shared_vocabulary.json").exists()
    model, seen = (
        (ctranslate2.Translator if is_translator else ctranslate2.Generator)(folder, compute_type="float32"),
        {},
    )
    vocabulary = json.loads(Path(folder, f"{'shared_' * is_translator}vocabulary.json").read_text())
    for length in (12, LONG):
        tokens = [vocabulary[x] for x in ids_of(length)]
        if is_translator:
            scores = model.score_batch([tokens], [tokens[:8]], max_input_length=0)[0]
            generated = model.translate_batch([tokens], beam_size=1, max_decoding_length=8, max_input_length=0)
            seen[f"generated {length}"] = generated[0].hypotheses
        else:
            scores = model.score_batch([tokens], max_input_length=0)[0]
            generated = model.generate_batch([tokens], max_length=8, include_prompt_in_result=False)
            seen[f"generated {length}"] = generated[0].sequences
        seen[f"scores {length}"] = np.array(scores.log_probs)
    return seen | {"tokens": vocabulary}


def of_onnx(folder):
    import onnxruntime
    import tokenizers

    session, seen = onnxruntime.InferenceSession(Path(folder, "model.onnx")), {}
    if Path(folder, "tokenizer.json").exists():  # without it, its users take the reference's
        seen = of_tokenizer(folder)
        seen["direct"] = [tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(x).ids for x in TEXTS]
    for length in (12, LONG):
        ids = np.array([ids_of(length)])
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(length)[None]}
        empty = {
            x.name: np.zeros([1, x.shape[1], 0, x.shape[3]], np.float32)
            for x in session.get_inputs()
            if "past" in x.name
        }
        for output, values in zip(session.get_outputs(), session.run(None, given | empty), strict=True):
            seen[f"{output.name} {length}"] = values[..., -4:, :]
    return seen


def of_llama_server(file, *flags):
    try:
        with running.llama_server(file, *flags) as url:
            return of_server(url)
    except AssertionError as error:
        return {"refused": str(error)}


def of_server(url):
    def post(path, **body):
        request = urllib.request.Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    try:
        seen = {"ids": [post("/tokenize", content=text, add_special=True)["tokens"] for text in TEXTS]}
        seen["chats"] = [post("/apply-template", messages=messages)["prompt"] for messages in CHATS]
        seen["by default"] = post("/completion", prompt="a", temperature=0, grammar='root ::= " a"{40}')["content"]
        for length in (12, LONG):
            answer = post("/completion", prompt=ids_of(length), n_predict=12, temperature=0, n_probs=5)
            seen[f"generated {length}"] = answer["content"]
            seen[f"logits {length}"] = np.array(
                [x["logprob"] for x in answer["completion_probabilities"][0]["top_logprobs"]]
            )
    except (urllib.error.URLError, ConnectionError, LookupError) as error:
        return {"refused": repr(error)}
    return seen
