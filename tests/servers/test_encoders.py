"""An embedder and a reranker behind a real llama-server."""

import math
import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.helpers import made_once, probes, unexamined
from tests.models import MINILM
from tests.servers import running
from tests.servers.proxy import proxy

pytestmark = pytest.mark.needs("llama-server")
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"

# llama.cpp gives each token the first type, and its converter keeps the whole of a head only in this form.
WRITE_RERANKER = """
import json, shutil, sys, torch, transformers
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
sizes |= dict(vocab_size=len(tokenizer), max_position_embeddings=258, type_vocab_size=1)
sizes |= dict(bos_token_id=101, eos_token_id=102)
config = transformers.RobertaConfig(**sizes, num_labels=1, initializer_range=0.15)
transformers.RobertaForSequenceClassification(config).save_pretrained(sys.argv[2])
shutil.copyfile(f"{sys.argv[1]}/vocab.txt", f"{sys.argv[2]}/vocab.txt")  # so the converter takes it for WordPiece
with open(f"{sys.argv[2]}/tokenizer_config.json", "w") as file:
    json.dump({"tokenizer_class": "BertTokenizer", "model_max_length": 256}, file)
"""


@pytest.fixture(scope="module")
def minilm(script):
    """The model, and its GGUF file."""
    model = Path(snapshot_download(MINILM, local_files_only=True, allow_patterns="config.json"))

    def convert(folder):
        folder.mkdir()
        script(running.CONVERT, model, "--outtype", "f32", "--outfile", folder / "F32.gguf")

    return model, made_once("minilm-gguf", convert) / "F32.gguf"


@pytest.fixture(scope="module")
def embedder(minilm):
    with running.llama_server(minilm[1], "--embeddings") as url:
        yield url


def test_minilm_passes_and_fails_with_another_pooling(check, minilm, embedder):
    with running.llama_server(minilm[1], "--embeddings", "--pooling", "cls") as url:
        right, wrong = check(embedder, model=minilm[0]), check(url, model=minilm[0])
    assert (right.returncode, {probes(right.cell)[x] for x in ("head", "batched", "long")}) == (0, {"pass"}), (
        right.stdout
    )
    assert (wrong.returncode, "it takes its first token" in wrong.faults["head"], "--pooling" in wrong.stdout) == (
        1,
        True,
        True,
    ), wrong.stdout


def reversed_batch(exchange):
    exchange.body["input"].reverse()


def cut_texts(exchange):
    exchange.body["input"] = [text[:600] for text in exchange.body["input"]]


@pytest.mark.parametrize(
    ("change", "probe", "cause"), [(reversed_batch, "batched", "in a batch"), (cut_texts, "long", "on long inputs")]
)
def test_a_fault_in_batches_or_on_long_inputs(check, minilm, embedder, change, probe, cause):
    def handle(exchange):
        if exchange.path == EMBEDDINGS:
            change(exchange)
        return exchange.forward()

    with proxy(embedder, handle) as url:
        done = check(url, model=minilm[0])
    assert (list(done.faults), cause in done.faults.get(probe, "")) == ([probe], True), done.stdout


def test_a_long_text_that_is_refused_is_a_gap(check, minilm):
    with running.llama_server(minilm[1], "--embeddings", "--ubatch-size", 160) as url:
        done = check(url, model=minilm[0])
    assert (done.returncode, "it is refused" in unexamined(done.cell).values(), "--ubatch-size" in done.stdout) == (
        3,
        True,
        True,
    ), done.stdout


def test_an_embedder_for_a_decoder_is_a_usage_error(check, embedder):
    done = check(embedder)
    assert (done.returncode, "only embeds or reranks" in done.stderr) == (2, True), done.stdout + done.stderr


def test_a_reranker(check, minilm, script):
    def make(folder):
        script(WRITE_RERANKER, minilm[0], folder / "model")
        script(running.CONVERT, folder / "model", "--outtype", "f32", "--outfile", folder / "F32.gguf")

    folder = made_once("reranker", make)

    def scored(change):
        def edit(reply):
            for row in reply["results"]:
                row["relevance_score"] = change(row["relevance_score"])

        return lambda exchange: exchange.edited(edit) if exchange.path == RERANK else exchange.forward()

    def without_its_query(exchange):
        if exchange.path == RERANK:
            exchange.body["query"] = "What?"
        return exchange.forward()

    with running.llama_server(folder / "F32.gguf", "--rerank") as url:
        as_it_comes = check(url, model=folder / "model")
    said = " ".join(as_it_comes.stdout.split())
    assert (as_it_comes.returncode, "for which the reference has" in said) == (1, True), said
    with (
        running.llama_server(
            folder / "F32.gguf", "--rerank", *re.search(r"(--override-kv) (\S+)\.", said).groups()
        ) as url,
        proxy(url, scored(lambda x: 1 / (1 + math.exp(-x)))) as sigmoid,
        proxy(url, without_its_query) as deaf,
    ):
        done = [check(each, model=folder / "model") for each in (url, sigmoid, deaf)]
    assert [each.returncode for each in done] == [0, 0, 1], done[0].stdout + done[1].stdout
    assert "its scores are off" in done[2].faults["head"]
