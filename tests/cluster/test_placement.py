from types import SimpleNamespace

import pynvml

from harness.cluster import host
from harness.cluster.task import Task
from harness.core.step import Job
from tests.clusters import GIB, cluster, one_card_a_task


def task(ranks, **more):
    return Task(job=Job("", "", (), {}), label="", timeout=1, ranks=ranks, **more)


def test_ranks_that_each_see_their_own_card_as_gpu_0_have_two_cards():
    places = one_card_a_task().place(task(2, device="cuda"), [], ())
    assert [(x.rank, x.gpus[x.local_rank].uuid, x.shared_gpu) for x in places] == [
        (0, "GPU-a", False),
        (1, "GPU-b", False),
    ]


def test_each_rank_gets_a_gpu_of_its_own_where_there_are_enough():
    def placed(hosts, ranks, running=()):
        places = hosts.place(task(ranks, device="cuda"), running, ())
        return places and [(x.host.name, x.gpus[x.local_rank].id, x.shared_gpu) for x in places]

    assert placed(cluster((2, 2)), 2) == [("host0", "GPU-0", False), ("host0", "GPU-1", False)]
    assert placed(cluster((2, 1), (2, 1)), 2) == [("host0", "GPU-0", False), ("host1", "GPU-0", False)]
    assert placed(cluster((2, 1)), 2) == [("host0", "GPU-0", True)] * 2
    hosts, first = cluster((3, 2)), task(1, device="cuda")
    running = [(first, hosts.place(first, [], ()))]
    assert (placed(hosts, 1, running), placed(hosts, 2, running)) == ([("host0", "GPU-1", False)], None)


def test_cells_wait_for_memory():
    hosts, large = cluster((2, 0), memory=10 * GIB), task(1, memory=6 * GIB)
    running = [(large, hosts.place(large, [], ()))]
    assert hosts.place(large, running, ()) is None
    assert [place.rank for place in hosts.place(task(1, memory=3 * GIB), running, ())] == [1]


def test_visible_gpus_are_read_from_the_driver(monkeypatch):
    def memory(index):
        if index:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(used=8 << 30, free=100)

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": ["GPU-aa", "GPU-bb"].__getitem__,
        "nvmlDeviceGetName": ["First", "Second"].__getitem__,
        "nvmlDeviceGetMemoryInfo": memory,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    first, second = ("First", 100, "GPU-aa"), ("Second", 0, "GPU-bb")
    for visible, found in (("1,0", [second, first]), ("GPU-b", [second]), ("-1,0", []), ("", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [(gpu.name, gpu.memory, gpu.uuid) for gpu in host.find_gpus()] == found
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert host.find_gpus()[0].is_in_use
