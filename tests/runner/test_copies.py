"""Two copies of a small model share a cell's probes."""

import numpy as np
import pytest

from harness.cluster.host import RankResources
from harness.cluster.placement import Cluster
from harness.runner import cells, copies
from harness.trace.trace import load_trace
from tests.helpers import case_of, probes
from tests.models import LLAMA, T5


@pytest.mark.parametrize(
    ("model", "verdict"), [(LLAMA, "pass"), (T5 | {"layer_norm_epsilon": 0.01}, "drift")], ids=["sound", "faulty"]
)
def test_two_copies_give_what_one_gives(run, settings, monkeypatch, model, verdict):
    found = []
    for count in (1, 2):
        monkeypatch.setattr(cells, "copies_of", lambda *_, count=count: count)
        (cell,) = run(case_of(model)).cells
        found.append((list(probes(cell).items()), load_trace(settings.report_dir / cell.trace).probes))
        assert cell.verdict == verdict
    (verdicts, one), (shared, two) = found
    assert verdicts == shared
    for name, probe in one.items():
        assert [x.tokens for x in probe.outputs] == [x.tokens for x in two[name].outputs]
        for entry, sketch in probe.sketches.items():
            np.testing.assert_allclose(two[name].sketches[entry].values, sketch.values, atol=1e-3)


def test_only_a_small_model_with_the_cores_to_itself_is_loaded_twice(tmp_path):
    def count(size=100 << 20, *, cpus=(0, 1), ranks=1, memory=8 << 30, device="cpu", task="decoder", **variant):
        with (tmp_path / "model.bin").open("wb") as file:
            file.truncate(size)
        cluster = Cluster([RankResources("here", list(cpus), memory, [])] * ranks)
        return copies.copies_of(case_of(LLAMA, **variant).variants["x"], tmp_path, task, cluster, device)

    assert count() == 2
    machines = [count(cpus=[0]), count(ranks=2), count(memory=1 << 30), count(device="cuda")]
    models = [count(1 << 20), count(1 << 30), count(task="encoder"), count(backend="transformers")]
    cases = [count(load={"intra_threads": 2}), count(limits={"host_memory": "1 GiB"})]
    assert {*machines, *models, *cases} == {1}
