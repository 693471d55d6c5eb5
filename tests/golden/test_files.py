import errno
import os
from pathlib import Path

import numpy as np
import pytest

from harness.checks.weights import CHECKSUMS
from harness.golden import store, stream
from harness.golden.golden import load_golden, save_golden
from harness.support.errors import HarnessError
from tests.conftest import ROOT

PRECISIONS = {"float32", "float16", "bfloat16", "int8_float32", "int8_float16", "int8_bfloat16", "int8_saturated"}


@pytest.mark.parametrize("path", sorted((ROOT / "goldens").glob("*.safetensors")), ids=lambda path: path.stem)
def test_a_shipped_golden_is_small_and_complete(path):
    golden = load_golden(path)
    routing = golden.routes.experts.nbytes + golden.routes.margins.nbytes if golden.routes else 0  # for each layer
    assert path.stat().st_size <= 600 * golden.positions + 200 * len(golden.part(CHECKSUMS)) + routing
    assert set(golden.noise) >= PRECISIONS | {"stored_float16", "stored_bfloat16", "stored_int8"}
    assert ("flipped_routes" in golden.noise) == bool(golden.routes)
    assert {"transformers", "torch"} <= set(golden.provenance.versions)


def test_a_golden_of_format_1_opens_whole(tmp_path):
    golden = load_golden(Path(__file__).parents[1] / "formats/golden-1.safetensors")
    assert (golden.facts.width, golden["prompt 3"].text, len(golden["random 4"].prompt)) == (
        512,
        "Once upon a time",
        40,
    )
    save_golden(golden, tmp_path / "again")
    again = load_golden(tmp_path / "again")
    assert (again.facts, again.provenance, again.beams) == (golden.facts, golden.provenance, golden.beams)
    for before, after in zip(golden.entries, again.entries, strict=True):
        assert np.array_equal(before.sketch.values, after.sketch.values)
        assert np.array_equal(before.shifts["float16"], after.shifts["float16"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[:-1] + bytes([x[-1] ^ 1]),
        lambda x: x[: len(x) // 2],
        lambda x: b"",
        lambda x: x.replace(b"Once", b"Onze"),
    ],
)
def test_damage_is_noticed(tmp_path, damage):
    (tmp_path / "golden").write_bytes(damage((ROOT / "goldens/tiny-llama.safetensors").read_bytes()))
    with pytest.raises(store.Damaged):
        load_golden(tmp_path / "golden")


def test_a_newer_format_is_refused_by_name(tmp_path):
    store.save(tmp_path / "golden", version=7, description={}, arrays={})
    with pytest.raises(HarnessError, match="has format 7, and this release reads up to 6"):
        load_golden(tmp_path / "golden")


def test_a_full_disk_leaves_the_old_golden_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "golden"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(HarnessError, match="No space left"):
        save_golden(load_golden(ROOT / "goldens/tiny-llama.safetensors"), path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


def test_the_seeded_stream_is_frozen():
    assert stream.integers("frozen", 4, 1000).tolist() == [812, 498, 632, 593]
    assert stream.normal("frozen", (2,)).tolist() == [2.799227237701416, -0.012976638041436672]
    values = stream.normal("spread", (3 << 20,))
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=3e-3)
