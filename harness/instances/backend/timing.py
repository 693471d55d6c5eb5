"""Times the prompts on a loaded model, one request at a time, with the variant's own decoding options."""

import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from harness.backends import lookup
from harness.backends.capabilities import OwnHead, declared_by
from harness.backends.client import client_for
from harness.core.step import Context, step
from harness.core.worker import memory
from harness.golden.golden import Entry, GoldenFiles
from harness.instances.backend.instance import Loading
from harness.protocol import Search

MOST_REQUESTS = 32
WARM_UP = 2
LEAST_SECONDS = 1.0  # a fast model's prompts are served again until they have taken this long


@dataclass(frozen=True, kw_only=True)
class Timing:
    seconds: list[float]  # of each request
    tokens: int  # generated, or read by an encoder
    peak_bytes: int


@step
def time_requests(context: Context, loading: Loading, files: GoldenFiles) -> Timing:
    backend_class, load = loading.backend_and_load(context, golden := files.load())
    context.progress("loading")
    backend = backend_class(load)
    client, search = client_for(backend, golden), Search(max_new_tokens=golden.facts.max_new_tokens, production=True)

    def serve(entry: Entry) -> tuple[float, int]:
        context.progress("timing")
        request = client.request(replace(entry, target=[]))
        started = time.perf_counter()
        if load.task == "encoder":
            encode = backend.head if OwnHead in declared_by(backend) and not backend.gives_states else backend.encode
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
    lookup.close(backend)
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    peak = int(found[1]) * 1024 if found else memory.proportional()
    return Timing(seconds=[seconds for seconds, _ in served], tokens=sum(x for _, x in served), peak_bytes=peak)
