"""SGLang and vLLM on a CPU. `make test-servers` runs these, in a network that has only loopback."""

import os

import psutil
import pytest

from harness.runner.selection import cells_of
from tests.helpers import probes, verdicts
from tests.models import LLAMA, MIXTURE
from tests.servers import running
from tests.servers.install import HERE

pytestmark = [
    pytest.mark.needs("sglang", "vllm"),
    pytest.mark.skipif(
        not os.environ.get("HARNESS_TEST_SERVERS"), reason="it takes a network of its own: make test-servers"
    ),
]
SERVERS = {x: {"backend": x, "python": str(running.SERVERS / x / "bin/python")} for x in ("sglang", "vllm")}
MODEL = LLAMA | {"attention_bias": False}
on_both = pytest.mark.parametrize("server", SERVERS)


def planted(server, fault, parallel="tensor"):
    hook = {"target_modules": ["*.1.mlp.act_fn"], "hook_factory": "faulty_rank:plant", "config": {"fault": fault}}
    load = {"forward_hooks": [hook]} if server == "sglang" else {"worker_cls": "faulty_rank.Worker"}
    env = {"PYTHONPATH": str(HERE), "FAULT": fault}
    return SERVERS[server] | {"parallel": parallel, "load": load, "env": env, "skip": running.SLOWEST}


@pytest.fixture(autouse=True)
def leaves_no_process():
    assert running.has_only_loopback()
    yield
    network = os.readlink("/proc/self/ns/net")  # noqa: PTH115
    named = [
        x
        for x in psutil.process_iter(["cmdline"])
        if "".join(x.info["cmdline"] or ()).startswith(("sglang::", "VLLM::"))
    ]
    assert [x for x in named if os.readlink(f"/proc/{x.pid}/ns/net") == network] == []  # noqa: PTH115


@on_both
def test_a_seeded_llama_passes_on_one_rank_and_split_on_two(run, server):
    whole, *split = run(MODEL, {"x": SERVERS[server] | {"parallel": ["tensor", "pipeline"]}}, ranks=2).cells
    assert (whole.verdict, len(split)) == ("pass", 2), (whole.reason, whole.details)
    for cell in split:
        assert cell.verdict == "pass", (cell.reason, cell.details)
        assert (probes(cell)["sharded"], probes(cell)["one-rank"]) == ("pass", "pass")
        most = 0.6 if cell.parallel == "tensor" else 0.75  # each of SGLang's stages has the output layer
        assert all(rank.weight_bytes < most * whole.by_rank[0].weight_bytes and rank.curve for rank in cell.by_rank)


@on_both
def test_a_mixture_passes_in_tensor_parallel_and_expert_parallel_needs_gpus(run, server):
    variant = SERVERS[server] | {"parallel": ["tensor", "expert"], "skip": running.SLOWEST}
    report = run(MIXTURE, {"x": variant}, ranks=2)
    assert (list(verdicts(report).values()), report.exit_status) == (["pass", "pass", "skip"], 3), report.cells[
        1
    ].reason
    assert "expert parallel needs GPUs" in report.incomplete[0]


@on_both
def test_a_fault_in_one_rank_is_tp_drift(run, server):
    whole, *split = run(MODEL, {"x": planted(server, "scale", ["tensor", "pipeline"])}, ranks=2).cells
    assert (whole.verdict, [(x.verdict, x.link) for x in split]) == ("pass", 2 * [("tp-drift", "sharding")])


def test_a_declared_fault_of_every_rank_is_not_blamed_on_sharding(run):
    variant = planted("sglang", "scale on every rank") | {"xfail": {"verdict": "drift", "reason": "planted"}}
    report = run(MODEL, {"x": variant}, ranks=2)
    assert verdicts(report) == {"x-float32-1": "xfail", "x-float32-2": "xfail"}, report.cells[1].reason


@on_both
@pytest.mark.parametrize(
    ("fault", "verdict", "cause"),
    [
        ("kill", "crash", "rank 1 was killed by signal 9"),
        ("stop", "hang", "rank 1 is stopped by a signal"),
        ("memory", "oom", "went over the case's limit"),
    ],
)
def test_a_rank_that_ends_or_stalls_is_a_verdict(run, monkeypatch, server, fault, verdict, cause):
    from harness.runner import run as running_cases

    variant = planted(server, fault) | ({"limits": {"host_memory": "100 MiB"}} if fault == "memory" else {})
    monkeypatch.setattr(running_cases, "cells_of", lambda *arguments: cells_of(*arguments)[1:])
    (cell,) = run(MODEL, {"x": variant}, ranks=2, timeout=20).cells
    assert (cell.verdict, cause in cell.reason) == (verdict, True), cell.reason


@pytest.mark.parametrize("server", [running.sglang, running.vllm])
def test_a_running_server_passes_and_its_default_penalty_does_not(check, chat_model, server, tmp_path):
    with server(chat_model, "--dtype", "float32") as url:
        done = check(url, "--dtypes", "float32", "--strict", whole=True)
        held = check(url, "--dtypes", "float32", "--weights", chat_model)
    assert (done.returncode, held.returncode, done.cell.server.lower()) == (0, 0, server.__name__), (
        done.stdout + held.stdout
    )
    flag = "--override-generation-config" if server is running.vllm else "--preferred-sampling-params"
    with server(chat_model, "--dtype", "float32", flag, '{"repetition_penalty": 1.3}') as url:
        assert list(check(url, "--dtypes", "float32").faults) == ["sampling"]


def test_a_puppet_tests_the_parser_of_sglang(run, tool_models):
    model, skip = str(tool_models("json")[0]), ["long-answers", "boundaries", "tool-calls", "reasoning"]
    variant = SERVERS["sglang"] | {"skip": skip}
    variants = {"parsing": variant | {"load": {"tool_call_parser": "qwen"}}, "without": variant}
    parsing, without = (
        next(x for x in cell.probes if x.subject == "parser") for cell in run({"model": model}, variants).cells
    )
    assert parsing.verdict == "pass", (parsing.reason, parsing.where)
    assert "With one call, the model made 1 call, and the client gets none" in without.where
