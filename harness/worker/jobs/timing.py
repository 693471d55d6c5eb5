"""Times the prompts on a loaded model, one request at a time, with the variant's own decoding options."""

import re
import time
from dataclasses import replace
from pathlib import Path

from harness.probes.client import client_for
from harness.protocol import Search
from harness.trace.golden import Entry
from harness.wire.jobs import TimeRequests, Timing
from harness.wire.messages import Context
from harness.worker import memory
from harness.worker.jobs import cell

MOST_REQUESTS = 32
WARM_UP = 2
LEAST_SECONDS = 1.0  # a fast model's prompts are served again until they have taken this long


def run(context: Context, job: TimeRequests) -> Timing:
    golden, backend_class, load = cell.prepare(context, job.loading)
    context.progress("loading")
    backend = backend_class(load)
    client, search = client_for(backend, golden), Search(max_new_tokens=golden.facts.max_new_tokens, production=True)

    def serve(entry: Entry) -> tuple[float, int]:
        context.progress("timing")
        request = client.request(replace(entry, target=[]))
        started = time.perf_counter()
        if load.task == "encoder":
            encode = backend.encode if getattr(backend, "gives_states", True) else backend.head
            tokens = len(list(encode([request]))) * len(entry.prompt)
        elif load.task == "speech":
            tokens = len(backend.transcribe([request], search)[0].tokens)
        else:
            tokens = len(backend.generate([entry.prompt], search)[0].tokens)
        return time.perf_counter() - started, tokens

    entries = golden.group("text")
    entries = entries[:: -(-len(entries) // MOST_REQUESTS)]
    for entry in (entries * WARM_UP)[:WARM_UP]:
        serve(entry)
    served = list(map(serve, entries))
    # Ranks have to make the same requests, and their clocks differ.
    while context.ranks == 1 and sum(seconds for seconds, _ in served) < LEAST_SECONDS:
        served += map(serve, entries)
    cell.finish(backend)
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    peak = int(found[1]) * 1024 if found else memory.proportional()
    return Timing(seconds=[seconds for seconds, _ in served], tokens=sum(x for _, x in served), peak_bytes=peak)
