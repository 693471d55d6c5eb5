"""Wrong files that a note, a pattern or a wide limit could let through. Each has a sound twin that exits 0."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from harness.report.model import load_report
from tests.conftest import ASSETS
from tests.helpers import artifact_of, probes, write_case
from tests.models import BERT, LLAMA, T5, WHISPER
from tests.planted.artifacts import edited_export, edited_gguf
from tests.planted.checkpoints import as_embedder, edit_json, edited_checkpoint, with_a_template
from tests.planted.ruined import noise_in, outliers
from tests.quantize_onnx import quantized_export

WORDS = {"prompts": ["▁5 ▁6 ▁7 ▁8", "▁9 ▁10", "▁11 ▁12 ▁13"], "max_new_tokens": 8}
PLAIN_LLAMA = LLAMA | {"attention_bias": False}
AS_RERANKER = """
import sys, torch, transformers
torch.manual_seed(0)
transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1], num_labels=1).save_pretrained(sys.argv[2])
"""


@pytest.fixture
def made(pool, settings):
    def make(model, backend, **convert):
        reference = {"architecture": model} if isinstance(model, dict) else {"model": str(model)}
        return pool.wait(artifact_of(reference, {"backend": backend, "convert": convert}, pool, settings))[1]

    return make


@pytest.fixture
def checked(run):
    """Gives the exit status, and the cell that decides it."""

    def check(model, path, backend="transformers", *, inputs=WORDS, static=False, **variant):
        reference = model if isinstance(model, dict) else {"model": str(model)}
        report = run(reference, {"x": {"backend": backend, "path": str(path)} | variant}, inputs=inputs, static=static)
        return report.exit_status, next((x for x in report.cells if x.verdict != "pass"), report.cells[-1])

    return check


@pytest.fixture
def llama(folders, tmp_path):
    return edited_checkpoint(folders(PLAIN_LLAMA)[0], tmp_path / "llama")


@pytest.mark.slow
def test_a_faithful_int8_folder_that_outliers_ruin(checked, made, chat_model, tmp_path):
    loud = edited_checkpoint(chat_model, tmp_path / "loud", weights=outliers(every=16, factor=1000))
    ruined, sound = (made(x, "ctranslate2", quantization="int8") for x in (loud, chat_model))
    both = {"dtypes": ["float32", "int8"], "inputs": {}}
    status, cell = checked(loud, ruined, "ctranslate2", **both)
    assert (status, cell.verdict, cell.used < 1, "mean KL is" in cell.reason) == (1, "over-limit", True, True)
    assert checked(loud, ruined, "ctranslate2", **both, limits={"mean_kl": 50})[0] == 0
    assert checked(chat_model, sound, "ctranslate2", **both)[0] == 0


@pytest.mark.slow
def test_a_faithful_static_export_that_is_ruined(checked, made, folders, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ASSETS / "genai")  # ONNX Runtime's quantizers need onnx-ir

    def loud(tensors):
        for name in (name for name in tensors if name.endswith("value.weight")):
            tensors[name][0] *= 1000
            tensors[name.replace("self.value", "output.dense")] *= 4
            tensors[name.replace("self.value", "output.dense")][:, 0] /= 4000

    rows, results = np.random.default_rng(0).integers(5, 500, (16, 32)).tolist(), []
    for name, change in (("loud", loud), ("sound", None)):
        model = as_embedder(
            edited_checkpoint(folders(BERT)[0], tmp_path / name, weights=change), tmp_path / f"{name}-e"
        )
        # In 7 bits no product saturates, so every CPU computes the same.
        export = quantized_export(
            made(model, "onnxruntime"), tmp_path / f"{name}-q", "inputs of products", rows, reduce_range=True
        )
        results.append(checked(model, export, "onnxruntime", dtypes=["float32", "int8"]))
    (status, cell), (sound, _) = results
    assert (status, cell.verdict, "the worst cosine is" in cell.reason, sound) == (1, "over-limit", True, 0), (
        cell.reason
    )


@pytest.mark.needs("llama.cpp")
def test_noise_in_every_layer_is_no_unknown_layout(checked, made, folders, tmp_path):
    noisy = edited_checkpoint(folders(PLAIN_LLAMA)[0], tmp_path / "noisy", weights=noise_in("q_proj"))
    wrong, sound = (made(x, "llama.cpp", quantization="Q4_0") for x in (noisy, PLAIN_LLAMA))
    status, cell = checked(PLAIN_LLAMA, wrong, "llama.cpp")
    assert (status, cell.link, "q_proj.weight is missing, or has other values" in cell.reason) == (1, "weights", True)
    assert [checked(PLAIN_LLAMA, x, "llama.cpp", static=True)[0] for x in (wrong, sound)] == [3, 0]
    assert checked(PLAIN_LLAMA, sound, "llama.cpp")[0] == 0


def with_a_dense_layer(model, seed=0):
    (model / "2_Dense").mkdir(exist_ok=True)
    weight = np.random.default_rng(seed).standard_normal((32, 64), np.float32)
    safetensors.numpy.save_file({"linear.weight": weight}, model / "2_Dense/model.safetensors")
    (model / "2_Dense/config.json").write_text('{"activation_function": "torch.nn.Identity"}')
    dense = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    edit_json(model / "modules.json", lambda modules: modules.__setitem__(slice(2, -1), [dense]))
    return model


def test_an_embedder_is_run_with_its_own_modules(checked, folders, tmp_path):
    model = with_a_dense_layer(as_embedder(folders(BERT)[0], tmp_path / "model"))
    (model / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    copy, other, shorter = (shutil.copytree(model, tmp_path / name) for name in ("copy", "other", "shorter"))
    edit_json(shorter / "sentence_bert_config.json", lambda values: values.update(max_seq_length=128))
    status, bare = checked(model, folders(BERT)[0])
    assert (status, "modules.json is missing" in bare.reason, bare.worst_cosine) == (1, True, None)
    status, dense = checked(model, with_a_dense_layer(other, seed=1))
    assert (status, "its head's layer 1" in dense.reason or "task_head" in dense.reason) == (1, True), dense.reason
    assert "max_seq_length is 128" in checked(model, shorter)[1].reason
    status, sound = checked(model, copy)
    assert (status, probes(sound)["head"]) == (0, "pass"), sound.reason


def test_a_classifier_is_run_with_its_own_head(checked, folders, script, tmp_path):
    script(AS_RERANKER, model := edited_checkpoint(folders(BERT)[0], tmp_path / "model"), model)
    other = edited_checkpoint(model, tmp_path / "other", weights=noise_in("classifier"))
    (status, sound), (wrong, _) = checked(model, shutil.copytree(model, tmp_path / "copy")), checked(model, other)
    assert (status, probes(sound)["head"], wrong) == (0, "pass", 1), sound.reason


@pytest.mark.needs("llama.cpp")
def test_a_reranker_with_its_classifier_and_no_pooler(checked, made, folders, script, tmp_path):
    script(AS_RERANKER, model := edited_checkpoint(folders(BERT)[0], tmp_path / "model"), model)
    status, cell = checked(model, made(model, "llama.cpp"), "llama.cpp")
    assert (status, "a pooler or a dense layer) is missing" in cell.reason) == (1, True), cell.reason
    assert cell.effect.what == "rankings"  # it was run as llama.cpp ranks
    assert checked(model, made(model, "ctranslate2"), "ctranslate2")[0] == 0


@pytest.mark.parametrize(
    ("original", "changed", "status", "named"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, {"rope_scaling": None}, 1, "rope_type is default"),
        ({}, {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, 1, "rope_type is dynamic"),
        ({}, {"architectures": ["MistralForCausalLM"]}, 1, "architectures is MistralForCausalLM"),
        ({}, {"model_type": "mistral"}, 1, "model_type is mistral"),
        ({"output_multiplier": 1.0}, {"output_multiplier": 2.0}, 1, "output_multiplier is 2"),
        ({}, {"output_multiplier": 2.0}, 3, "output_multiplier"),
        ({"rope_scaling": None}, {"rope_scaling": {"rope_type": "default"}, "use_cache": False}, 0, ""),
    ],
)
def test_a_config_is_compared_both_ways_as_it_is_resolved(checked, llama, tmp_path, original, changed, status, named):
    edit_json(llama / "config.json", lambda values: values.update(original))
    found, cell = checked(llama, edited_checkpoint(llama, tmp_path / "copy", config=changed))
    assert (found, named in cell.reason) == (status, True), cell.reason


@pytest.mark.parametrize(
    ("original", "changed", "named"),
    [
        ({}, {"repetition_penalty": 1.3}, "repetition_penalty is 1.3, and the reference's is 1"),
        ({}, {"bad_words_ids": [[7]]}, "bad_words_ids is [[7]]"),
        ({"repetition_penalty": 1.3}, None, "with no generation_config.json: repetition_penalty is 1"),
        ({}, {"repetition_penalty": 1.0, "top_k": 50, "transformers_version": "9"}, ""),
    ],
)
def test_so_are_the_decoding_defaults(checked, llama, tmp_path, original, changed, named):
    ends = {"eos_token_id": json.loads((llama / "config.json").read_text())["eos_token_id"]}
    copy = shutil.copytree(llama, tmp_path / "copy", ignore=shutil.ignore_patterns("generation_config.json"))
    for folder, values in ((llama, original), (copy, changed)):
        if values is not None:
            (folder / "generation_config.json").write_text(json.dumps(ends | values))
    status, cell = checked(llama, copy)
    assert (status, named in cell.reason) == (int(bool(named)), True), cell.reason


@pytest.mark.parametrize(("loop", "status"), [("messages[-8:]", 1), ("messages[-500:]", 1), ("messages[0:]", 0)])
def test_a_template_that_forgets_the_start_of_a_conversation(checked, chat_model, tmp_path, loop, status):
    def edit(config):
        config["chat_template"] = config["chat_template"].replace("in messages %}", f"in {loop} %}}")

    edit_json((copy := shutil.copytree(chat_model, tmp_path / "copy")) / "tokenizer_config.json", edit)
    found, cell = checked(chat_model, copy, static=True)
    assert (found, "renders a conversation differently" in cell.reason) == (status, bool(status))


@pytest.mark.parametrize("static", [True, False])
def test_a_safetensors_file_that_is_cut_in_half(checked, llama, tmp_path, static):
    file = shutil.copytree(llama, tmp_path / "copy") / "model.safetensors"
    assert checked(llama, file.parent, static=static)[0] == 0
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    status, cell = checked(llama, file.parent, static=static)
    assert (status, "model.safetensors is cut short" in cell.reason) == (1, True), cell.reason


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [{"long_cap": 512}, {}])
def test_an_export_whose_positions_stop_at_256(checked, made, tmp_path, inputs):
    import onnx

    def clamp(model):
        (node,) = [x for x in model.graph.node if x.op_type == "Gather" and "position_embeddings" in x.input[0]]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(255), "last"))
        at = list(model.graph.node).index(node)
        model.graph.node.insert(at, onnx.helper.make_node("Min", [node.input[1], "last"], ["clamped"]))
        model.graph.node[at + 1].input[1] = "clamped"

    wrong = edited_export(sound := made(BERT, "onnxruntime"), tmp_path / "wrong", clamp)
    (status, cell), (twin, _) = (checked(BERT, x, "onnxruntime", inputs=WORDS | inputs) for x in (wrong, sound))
    assert (status, probes(cell)["long"], probes(cell)["batched"], cell.longest_input, twin) == (
        1,
        "drift",
        "pass",
        512,
        0,
    )


@pytest.mark.parametrize("model", [LLAMA, T5, BERT, WHISPER], ids=lambda model: model["model_type"])
def test_long_cap_is_reached_for_every_task(run, model):
    cap = 210 if model is WHISPER else 300
    report = run(model, {"x": {"backend": "ctranslate2"}}, inputs={"long_cap": cap, "max_new_tokens": 2})
    assert (report.exit_status, report.cells[0].longest_input) == (0, cap)


def test_a_golden_without_that_input_gets_it_or_cannot_tell(call, tmp_path):
    case = {"reference": {"architecture": LLAMA}, "variants": {"x": {"backend": "ctranslate2"}}}
    write_case(tmp_path, "x", **case)
    assert "the longest input had 200 tokens" in call("run", "x").stdout
    write_case(tmp_path, "x", **case, inputs={"long_cap": 1024})
    frozen, free = call("run", "x", "--frozen"), call("run", "x")
    assert (frozen.returncode, "--accept long-cap" in frozen.stdout) == (3, True)
    assert (free.returncode, "the longest input had 1,024 tokens" in free.stdout) == (0, True)


def test_a_window_out_of_reach_under_pytest_and_accepted(call, command, tmp_path):
    reference = {"architecture": PLAIN_LLAMA | {"model_type": "mistral", "sliding_window": 4096}}
    write_case(tmp_path, "x", reference=reference, variants={"x": {"backend": "ctranslate2"}})
    done, tested = call("run", "x"), command("cases", module="pytest")
    assert (done.returncode, load_report(tmp_path / "reports/latest").cells[0].verdict) == (3, "inconclusive")
    assert all(x in done.stdout for x in ("CANNOT TELL", "Set `long_cap` to 4136", "--accept sliding-window"))
    assert (tested.returncode, "1 failed" in tested.stdout, "--harness-accept sliding-window" in tested.stdout) == (
        1,
        True,
        True,
    )
    assert "<failure" in (tmp_path / "reports/latest/junit.xml").read_text()
    assert call("run", "x", "--accept", "sliding-window").returncode == 0
    write_case(
        tmp_path, "x", reference=reference, variants={"x": {"backend": "ctranslate2", "accept": "sliding-window"}}
    )
    done = call("run", "x")
    assert (done.returncode, "Not examined, and accepted: the sliding window" in done.stdout) == (0, True)


@pytest.mark.parametrize(("flags", "status"), [((), 3), (("--miniature",), 0)])
def test_a_miniature_in_place_of_the_model_with_no_case_named(call, tmp_path, flags, status):
    reference = {"model": "nobody/nothing", "architecture": LLAMA}
    write_case(tmp_path, "x", reference=reference, variants={"x": {"backend": "ctranslate2"}})
    done = call("run", *flags)
    assert (done.returncode, "only the miniature of x ran" in done.stdout) == (status, bool(status))


def test_a_declared_fault_excuses_about_its_own_size(checked, made, llama, tmp_path):
    folder = made(edited_checkpoint(llama, tmp_path / "other", weights=noise_in("1.mlp.down_proj")), "ctranslate2")

    def declared(**size):
        fault = {"verdict": "drift", "reason": "It is known.", "probes": ["weights", "batched"]} | size
        fault["probes"] += [x.subject for x in plain.probes if x.verdict.is_fault]
        return checked(llama, folder, "ctranslate2", xfail=fault)

    _, plain = checked(llama, folder, "ctranslate2")
    (status, cell), (smaller, too_large) = declared(mean_kl=plain.kl), declared(mean_kl=plain.kl / 2)
    assert (status, cell.verdict, f"mean KL is {plain.kl:.3g}" in cell.known_fault.seen) == (0, "xfail", True)
    assert (smaller, "that is more than the known fault" in too_large.reason) == (1, True)


@pytest.mark.needs("llama.cpp")
@pytest.mark.parametrize(("key", "value"), [("penalty_repeat", 1.3), ("xtc_probability", 0.5)])
def test_a_gguf_file_that_adds_a_decoding_default(checked, made, tmp_path, key, value):
    sound = made(PLAIN_LLAMA, "llama.cpp") / "model.gguf"
    added = edited_gguf(sound, tmp_path / "added.gguf", metadata={f"general.sampling.{key}": value})
    (status, cell), (twin, _) = (checked(PLAIN_LLAMA, x, "llama.cpp", static=True) for x in (added, sound))
    assert (status, key in cell.reason, twin) == (1 if key == "penalty_repeat" else 3, True, 0)


def test_a_declared_drift_excuses_no_decoding_default(checked, llama, tmp_path):
    ends = {"eos_token_id": json.loads((llama / "config.json").read_text())["eos_token_id"]}
    (llama / "generation_config.json").write_text(json.dumps(ends))
    drifting = edited_checkpoint(llama, tmp_path / "drifting", config={"rms_norm_eps": 1e-3})
    both, penalized = (shutil.copytree(x, tmp_path / name) for name, x in (("both", drifting), ("penalized", llama)))
    for folder in (both, penalized):
        (folder / "generation_config.json").write_text(json.dumps(ends | {"repetition_penalty": 5}))
    results = [checked(llama, x, xfail={"verdict": "drift", "reason": "Known."}) for x in (drifting, both, penalized)]
    assert [(status, "repetition_penalty" in cell.reason) for status, cell in results] == [
        (0, False),
        (1, True),
        (1, True),
    ]


def test_a_cast_to_float16_is_run_in_float16(call, llama, tmp_path):
    def loud(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] *= 2.0**15
        tensors["model.layers.0.mlp.down_proj.weight"] /= 2.0**5

    def to_float16(tensors):
        tensors.update({name: x.astype(np.float16) for name, x in tensors.items()})

    statuses = []
    for model in (llama, edited_checkpoint(llama, tmp_path / "loud", weights=loud)):
        cast = edited_checkpoint(model, tmp_path / f"{model.name}-16", weights=to_float16, config={"dtype": "float16"})
        statuses.append(call("check", model, cast, "--max-new-tokens", 4, "--long-cap", 128).returncode)
        assert [cell.dtype for cell in load_report(tmp_path / "reports/latest").cells] == ["float32", "float16"]
    assert statuses == [0, 1]


@pytest.mark.parametrize(
    ("original", "changed"),
    [
        ("{{ '<think></think>' if enable_thinking is false else '' }}", ""),
        ("{{ (tools or []) | tojson }}", "{{ (tools or [])[:1] | tojson }}"),
        ("{{ (tools or []) | tojson }}", "{{ (tools or []) | tojson(ensure_ascii=true) }}"),
        ("{{ strftime_now('%d %b %Y') }}", "{{ strftime_now('%Y') }}"),
    ],
)
def test_a_template_that_differs_outside_its_branches(checked, chat_model, tmp_path, original, changed):
    model, copy, respelled = (
        with_a_template(chat_model, tmp_path / name, lambda template, more=more: template + more)
        for name, more in (("model", original), ("copy", changed), ("respelled", original + "{# the same #}"))
    )
    (status, cell), (twin, _) = (checked(model, x, static=True) for x in (copy, respelled))
    assert (status, "renders a conversation differently" in cell.reason, twin) == (1, True, 0)


def test_a_tokenizer_json_whose_rules_transformers_replaces(checked, chat_model, tmp_path):
    copy = shutil.copytree(chat_model, tmp_path / "copy")
    edit_json(copy / "tokenizer.json", lambda tokenizer: tokenizer.update(normalizer={"type": "Lowercase"}))
    status, cell = checked(chat_model, copy, static=True)
    assert (status, "gives other ids" in cell.reason) == (1, True)


@pytest.mark.parametrize(("padding", "status"), [(1, 1), (2, 0)], ids=["BOS", "EOS"])
def test_a_padding_token_that_prompts_have(checked, chat_model, tmp_path, padding, status):
    copy = shutil.copytree(chat_model, tmp_path / "copy")
    edit_json(copy / "generation_config.json", lambda values: values.update(pad_token_id=padding))
    assert checked(chat_model, copy, static=True)[0] == status


def test_a_window_beside_a_switch_that_the_model_does_not_read(checked, llama, tmp_path):
    config = {"model_type": "mistral", "architectures": None, "use_sliding_window": False, "sliding_window": None}
    model = edited_checkpoint(llama, tmp_path / "mistral", config=config)
    status, cell = checked(model, edited_checkpoint(model, tmp_path / "copy", config={"sliding_window": 512}))
    assert (status, "sliding_window is 512" in cell.reason) == (1, True)


def test_an_embedder_as_a_newer_release_saves_it(checked, folders, tmp_path):
    """sentence-transformers 6 moves the length into tokenizer_config.json, and writes its defaults out."""
    model = as_embedder(folders(BERT)[0], tmp_path / "model")
    (model / "sentence_bert_config.json").write_text('{"max_seq_length": 64, "do_lower_case": false}')
    saved = shutil.copytree(model, tmp_path / "saved")
    (saved / "sentence_bert_config.json").write_text('{"transformer_task": "feature-extraction"}')
    longer = shutil.copytree(saved, tmp_path / "longer")
    edit_json(saved / "tokenizer_config.json", lambda values: values.update(model_max_length=64))
    (saved / "2_Normalize").mkdir()
    (saved / "checkpoint-500").mkdir()
    assert [checked(model, x, static=True)[0] for x in (saved, longer)] == [0, 1]

    edit_json(model / "1_Pooling/config.json", lambda values: values.update(include_prompt=False))
    status, cell = checked(model, saved, static=True)
    assert (status, "include_prompt" in cell.reason) == (1, True)
