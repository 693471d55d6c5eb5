"""A check takes no GPU that a running server may be using."""

import pytest

from harness.case.options import Settings
from harness.cluster.host import Gpu
from harness.runner.selection import cells_of, choose_device
from harness.support.errors import HarnessError
from tests.clusters import GIB, cluster
from tests.helpers import make_case
from tests.models import LLAMA
from tests.servers import running

HERE, FILE = {"url": "http://127.0.0.1:1"}, {"backend": "ctranslate2"}
ELSEWHERE = {"url": "http://192.0.2.1"}  # reserved for documentation, and nothing is sent to it


def device_for(*variants, device="auto", in_use=False, **more):
    hosts, settings = cluster((1, 1)), Settings(device=device)
    hosts.hosts[0].gpus = [Gpu("0", "card", 80 * GIB, is_in_use=in_use)]
    case = make_case("x", {"reference": {"architecture": LLAMA}, "variants": dict(zip("ab", variants, strict=False))})
    return choose_device(settings, hosts, [(case, cell) for cell in cells_of(case, settings, 1)], **more)


def test_the_reference_of_a_server_runs_on_the_cpu_unless_a_gpu_is_asked_for():
    assert [device_for(HERE), device_for(ELSEWHERE), device_for(HERE, FILE, only_records=True)] == ["cpu"] * 3
    assert [device_for(FILE), device_for(HERE, device="cuda")] == ["cuda"] * 2


@pytest.mark.parametrize(("server", "in_use"), [(HERE, False), (ELSEWHERE, True)], ids=["here", "in a container"])
def test_other_variants_do_not_take_the_gpu_of_a_server_unasked(server, in_use):
    with pytest.raises(HarnessError, match="may be using this machine's GPUs.*--device cuda"):
        device_for(server, FILE, in_use=in_use)
    assert [device_for(server, FILE, in_use=in_use, device=x) for x in ("cuda", "cpu")] == ["cuda", "cpu"]


def test_an_idle_gpu_is_taken_beside_a_server_on_another_host():
    assert device_for(ELSEWHERE, FILE) == "cuda"


@pytest.mark.needs("llama-server")
def test_no_worker_of_a_check_on_the_serving_host_is_given_its_gpu(run, pool, chat_model, ggufs, tmp_path, monkeypatch):
    monkeypatch.setattr(pool.cluster.hosts[0], "gpus", [Gpu("GPU-served", "card", 8 * GIB, is_in_use=True)])
    given, context = [], pool._context
    monkeypatch.setattr(pool, "_context", lambda job, rank: given.append(context(job, rank)) or given[-1])
    with running.llama_server(ggufs["F32"]) as url:
        inputs = {"prompts": "Hello", "max_new_tokens": 2, "long_cap": 128}
        report = run({"model": str(chat_model)}, {"x": {"url": url}}, inputs=inputs, goldens=tmp_path)
    assert (report.exit_status, any(x.reference for x in given)) == (0, True)
    assert {(x.device, x.env["CUDA_VISIBLE_DEVICES"]) for x in given} == {("cpu", "")}
