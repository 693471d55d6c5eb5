"""Images, link by link: on checkpoints, on llama.cpp through libmtmd, and on llama-server."""

import json
import shutil

import numpy as np
import pytest

from harness.report.html import as_html
from tests.helpers import artifact_of, probes, unexamined
from tests.planted.artifacts import edited_gguf
from tests.planted.checkpoints import edit_json, edited_checkpoint
from tests.planted.images import FAULTS
from tests.programs import thorough
from tests.servers.running import SLOWEST, llama_server
from tests.vision_models import vision_model

INPUTS = {"prompts": ["one two three"], "max_new_tokens": 2, "long_cap": 128}
# What llama.cpp 8646 does differently from each family's reference.
LIVE_FAULTS = {
    "idefics3": {"image-padding", "image-resizing"},
    "gemma3": {"image-layout", "image-padding", "image-resizing"},
    "qwen2_5_vl": {"image-size", "image-padding", "image-resizing"},
    "qwen3_vl": {"image-size", "image-padding", "image-resizing", "image-tower"},
    "mistral3": {"image-size", "image-padding", "image-resizing"},
}
DECLARED = {"verdict": "drift", "probes": sorted(LIVE_FAULTS["idefics3"]), "reason": "llama.cpp's resizing"}


def faults(cell):
    return {probe.subject: str(probe.reason) for probe in cell.probes if probe.verdict.is_fault}


@pytest.fixture
def model(pool):
    return vision_model(pool, "idefics3")


@pytest.fixture
def checked(run):
    def check(reference, *variants, inputs=None, **options):
        named = {str(number): variant for number, variant in enumerate(variants)}
        return run({"model": str(reference)}, named, inputs=INPUTS | (inputs or {}), **options)

    return check


@pytest.fixture
def converted(pool, settings):
    def convert(reference, kind="F32"):
        variant = {"backend": "llama.cpp", "convert": {"quantization": kind}}
        return pool.wait(artifact_of({"model": str(reference)}, variant, pool, settings))[1]

    return convert


def checkpoint(path, **more):
    return {"backend": "transformers", "path": str(path)} | more


def gguf(folder, **more):
    return {"backend": "llama.cpp", "path": str(folder / "model.gguf")} | more


def with_settings(model, destination, **settings):
    shutil.copytree(model, destination)
    edit_json(destination / "preprocessor_config.json", lambda config: config.update(settings))
    return destination


def zero_the_projector(tensors):
    tensors["model.connector.modality_projection.proj.weight"] *= 0


def test_a_checkpoint_passes_whole_and_fails_with_its_projector_zeroed(checked, model, tmp_path):
    sound, zeroed = shutil.copytree(model, tmp_path / "sound"), tmp_path / "zeroed"
    edited_checkpoint(model, zeroed, weights=zero_the_projector)
    passed, failed = checked(model, checkpoint(sound), checkpoint(zeroed)).cells
    assert (passed.verdict, passed.not_examined) == ("pass", []), passed.reason
    assert {probes(passed)[f"image-{link}"] for link in ("layout", "resizing", "tower", "decoder")} == {"pass"}
    assert (failed.verdict, "modality_projection.proj.weight is all zeros" in failed.reason) == ("drift", True)


@pytest.mark.slow
def test_each_wrong_setting_of_a_checkpoint_is_named(checked, model, tmp_path):
    changes = {
        "image-colours": ({"image_mean": [0.485, 0.456, 0.406]}, "another mean or standard deviation"),
        "image-resizing": ({"resample": 2}, "filter is Lanczos, and this one is bilinear"),
        "image-size": ({"size": {"longest_edge": 128}}, "tiles, and the reference into"),
    }
    folders = [with_settings(model, tmp_path / name, **settings) for name, (settings, _) in changes.items()]
    other = shutil.copytree(model, tmp_path / "gelu")
    edit_json(other / "config.json", lambda config: config["vision_config"].update(hidden_act="gelu"))
    report = checked(model, *map(checkpoint, [*folders, other]))
    for cell, (probe, (_, named)) in zip(report.cells, changes.items(), strict=False):
        assert named in faults(cell)[probe] and cell.link == "images", faults(cell)
        assert probes(cell)["image-tower"] == probes(cell)["image-decoder"] == "pass"
        assert any("mean KL" in clue for clue in cell.clues)
    assert "It computes the exact GELU" in faults(report.cells[-1])["image-tower"]
    assert as_html(report).count('<img alt="The difference of the pixels" src="data:image/png;base64,iVBOR') >= 4


@pytest.mark.slow
def test_an_engine_that_mixes_up_channels_or_tiles_is_named(checked, model):
    variants = [{"backend": "tests.planted.images:FaultyImages", "load": {"fault": name}} for name in FAULTS]
    channels, tiles = map(faults, checked(model, *variants).cells)
    assert (list(channels), "its order is BGR" in channels["image-colours"]) == (["image-colours"], True)
    assert (list(tiles), "the reference's tile 2 is its tile 3" in tiles["image-order"]) == (["image-order"], True)


@pytest.mark.slow
def test_a_declared_drift_does_not_excuse_a_ruined_tower(checked, model):
    declared = {"verdict": "drift", "probes": ["image-tower", "image-decoder"], "reason": "It is a little off."}
    (cell,) = checked(model, {"backend": "tests.planted.images:RuinedTower", "xfail": declared}).cells
    assert (cell.failed, probes(cell)["image-tower"]) == (True, "degenerate")


@pytest.mark.slow
def test_a_sharded_checkpoint_in_half_precision_takes_the_users_images(checked, model, tmp_path):
    from PIL import Image

    Image.new("LA", (50, 30), (90, 128)).save(file := tmp_path / "grey.png")
    variant = {"backend": "transformers", "dtypes": ["bfloat16"], "tensor_parallel": True}
    cells = checked(model, variant, inputs={"images": [str(file)]}, ranks=2).cells
    assert [(cell.verdict, probes(cell)["image-decoder"]) for cell in cells] == [("pass", "pass")] * 2, cells[-1].reason


def test_a_processor_setting_that_no_built_in_image_shows_does_not_pass(checked, model, tmp_path):
    nested = shutil.copytree(model, tmp_path / "nested")
    own = json.loads((model / "preprocessor_config.json").read_text())
    edit_json(nested / "processor_config.json", lambda config: config.update(image_processor=own))
    wrong = shutil.copytree(nested, tmp_path / "wrong")
    edit_json(wrong / "processor_config.json", lambda config: config["image_processor"].update(image_mean=[0, 0, 0]))
    grey = with_settings(model, tmp_path / "grey", do_convert_rgb=False)
    sound, failed, unknown = checked(model, *map(checkpoint, (nested, wrong, grey)), static=True).cells
    assert (sound.verdict, "image_mean is [0, 0, 0]" in faults(failed)["image-settings"]) == ("pass", True)
    assert (unknown.verdict, "do_convert_rgb" in str(unexamined(unknown))) == ("inconclusive", True)


@pytest.mark.slow
def test_a_template_that_drops_the_images_of_later_turns_fails(checked, model, tmp_path):
    file = shutil.copytree(model, tmp_path / "own") / "chat_template.jinja"
    file.write_text(file.read_text().replace("'<image>'", "('<image>' if message is sameas messages[0] else '')"))
    (cell,) = checked(model, checkpoint(file.parent)).cells
    assert (cell.failed, cell.link) == (True, "images"), cell.reason


@pytest.mark.needs("llama.cpp")
def test_images_that_a_text_only_file_cannot_take_give_cannot_tell(checked, converted, model, tmp_path):
    from PIL import Image

    shutil.copy(converted(model) / "model.gguf", tmp_path)
    Image.new("RGB", (50, 30)).save(file := tmp_path / "black.png")
    (cell,) = checked(model, gguf(tmp_path), inputs={"images": [str(file)]}).cells
    assert (cell.verdict, "takes no images" in str(unexamined(cell))) == ("inconclusive", True)


def test_what_is_not_given_images_cannot_tell_unless_they_are_skipped(checked, model, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor_config.json"))
    unknown, skipped = checked(model, checkpoint(bare), checkpoint(bare, skip=["images"])).cells
    assert (unknown.verdict, "has no image processor" in str(unexamined(unknown))) == ("inconclusive", True)
    assert (skipped.verdict, "vision tower" in str(skipped.out_of_scope)) == ("pass", True)


@pytest.mark.needs("llama.cpp")
@pytest.mark.parametrize("family", [thorough(x) if x in ("gemma3", "qwen2_5_vl") else x for x in LIVE_FAULTS])
def test_each_family_has_a_verdict_on_llama_cpp(checked, converted, pool, family):
    reference = vision_model(pool, family)
    dtypes = ["float32", "int8"] if family == "idefics3" else ["float32"]
    for cell in checked(reference, gguf(converted(reference, "Q8_0"), dtypes=dtypes)).cells:
        found = faults(cell)
        assert (set(found), cell.not_examined, cell.link) == (LIVE_FAULTS[family], [], "images"), found
        assert "pads with black where the reference stretches" in found["image-padding"]
        assert f"this one is plain {'bicubic' if family == 'idefics3' else 'bilinear'}" in found["image-resizing"]
        assert "without aligning its corners" in found.get("image-tower", "without aligning its corners")


@pytest.mark.needs("llama.cpp")
def test_with_its_resizing_declared_each_fault_of_an_mmproj_fails_by_name(checked, converted, model, pool, tmp_path):
    folder = converted(model)

    def edited(name, **changes):
        return edited_gguf(folder / "mmproj.gguf", tmp_path / f"{name}.gguf", **changes)

    def swap_channels(tensors):
        tensors["v.patch_embd.weight"] = np.ascontiguousarray(tensors["v.patch_embd.weight"][:, ::-1])

    named = {
        edited(
            "zeroed", tensors=lambda x: x["mm.model.fc.weight"].fill(0)
        ): "modality_projection.proj.weight is missing",
        converted(vision_model(pool, "idefics3", 1)) / "mmproj.gguf": "another checkpoint of the same architecture",
        edited("swapped", tensors=swap_channels): "patch_embedding.weight",
        edited("mean", metadata={"clip.vision.image_mean": [0.485, 0.456, 0.406]}): "clip.vision.image_mean is [0.485",
        edited("quick", metadata={"clip.use_gelu": False}): "is quick GELU, and the reference's is GELU",
    }
    variants = [gguf(folder, xfail=DECLARED), *(gguf(folder, xfail=DECLARED, mmproj=str(file)) for file in named)]
    sound, *failed = checked(model, *variants).cells
    assert (sound.verdict, sound.failed, probes(sound)["image-tower"]) == ("xfail", False, "pass"), sound.reason
    for cell, words in zip(failed, named.values(), strict=True):
        assert cell.failed and words in cell.reason, cell.reason
    assert "image-colours" in faults(failed[3]) and "image-tower" in faults(failed[4])


@pytest.mark.needs("llama.cpp")
def test_a_declared_fault_of_images_excuses_none_of_text(checked, converted, model, tmp_path):
    folder = converted(model)
    edited_gguf(folder / "model.gguf", tmp_path / "model.gguf", metadata={"llama.rope.freq_base": 123.0})
    (alone := tmp_path / "alone").mkdir()
    shutil.copy(folder / "model.gguf", alone)
    shutil.copy(folder / "mmproj.gguf", tmp_path / "mmproj-F16.gguf")
    wrong, text_only = checked(model, gguf(tmp_path, xfail=DECLARED), gguf(alone)).cells
    assert wrong.failed and "rope.freq_base" in wrong.reason
    assert (text_only.verdict, "vision tower" in str(text_only.out_of_scope)) == ("pass", True)


@pytest.mark.needs("llama.cpp")
def test_the_files_alone_show_a_wrong_mmproj(checked, converted, model, pool):
    other = converted(vision_model(pool, "idefics3", 1)) / "mmproj.gguf"
    sound, wrong = checked(model, gguf(converted(model)), gguf(converted(model), mmproj=str(other)), static=True).cells
    assert (sound.verdict, wrong.verdict, list(faults(wrong))) == ("pass", "drift", ["mmproj-weights"])


@pytest.mark.needs("llama-server")
def test_llama_server_is_held_to_its_count_of_tokens_and_its_numbers(checked, converted, model, pool):
    folder, other = converted(model), converted(vision_model(pool, "idefics3", 1))
    started = {"backend": "llama-server", "path": str(folder / "model.gguf"), "skip": SLOWEST}
    with llama_server(folder / "model.gguf", "--mmproj", other / "mmproj.gguf", "-c", 4096) as url:
        own, wrong = checked(model, started, {"url": url, "skip": SLOWEST}).cells
    assert 'after "user:" it has " ' in faults(own)["image-layout"].replace("<|im_start|>", "")
    assert (probes(own)["image-tower"], "it resizes or pads differently" in faults(own)["image-pixels"]) == (
        "pass",
        True,
    )
    assert "its vision tower or its decoder" in faults(wrong)["image-tower"], json.dumps(faults(wrong))


@pytest.mark.needs("llama.cpp")
def test_an_mmproj_that_goes_missing_is_noticed(checked, converted, model, call, tmp_path):
    folder = shutil.copytree(converted(model), tmp_path / "files")
    assert "Checking images takes the reference" in " ".join(call("init", model, folder / "model.gguf").stdout.split())
    (case,) = tmp_path.glob("cases/*.toml")
    assert 'mmproj = "../files/mmproj.gguf"' in case.read_text()

    (folder / "mmproj.gguf").unlink()
    assert call("run", case).returncode == 2
    # Without the key, the declaration is all that says that the case is about images.
    for cell in checked(model, gguf(folder, xfail=DECLARED), gguf(folder, xfail=DECLARED, dtypes=["float16"])).cells:
        assert (cell.verdict, "this target takes no images" in str(cell.reason)) == ("inconclusive", True), cell.reason


@pytest.mark.needs("llama.cpp")
def test_a_declared_fault_of_images_cannot_be_told_without_the_reference(converted, model, call, tmp_path, monkeypatch):
    reference = shutil.copytree(model, tmp_path / "reference")
    call("init", reference, converted(model) / "model.gguf")
    case = tmp_path / "cases/reference.toml"
    declared = f'xfail = {{ verdict = "drift", probes = {DECLARED["probes"]}, reason = "resizing" }}\n'
    case.write_text(case.read_text() + declared)
    assert call("record", "reference").returncode == 0
    shutil.rmtree(reference)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "second cache"))
    done = call("run", "reference", "--frozen")
    assert (done.returncode, "xfail" in done.stdout, "--accept output" in done.stdout) == (3, False, False), done.stdout
