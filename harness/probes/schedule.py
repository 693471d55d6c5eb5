"""Runs a cell's probes in turn, and keeps what each gave or raised."""

import traceback
from collections.abc import Callable

from harness.probes.client import Inapplicable, Misshapen
from harness.probes.common import Named
from harness.protocol import Unsupported
from harness.support.errors import HarnessError
from harness.trace.trace import ProbeRun
from harness.wire.failures import describe_error, is_out_of_memory
from harness.wire.messages import Context

_IN_STEP_SECONDS = 2


def run_probes(probes: Named, context: Context, after_each: Callable[[], object]) -> dict[str, ProbeRun]:
    waiting, results = dict(probes), {}
    for name, probe in waiting.items():
        context.progress(name)
        results[name] = _attempt(probe, name, context)
        context.share_done(len(results) / len(waiting))
        after_each()
    return results


def _attempt(probe: Callable[[], ProbeRun], name: str, context: Context) -> ProbeRun:
    try:
        return probe()
    except Unsupported as error:
        return ProbeRun(skipped=str(error), applies=not isinstance(error, Inapplicable))
    except Misshapen as error:
        return ProbeRun(misshapen=str(error))
    except Exception as error:
        if isinstance(error, HarnessError) or is_out_of_memory(error) or not _all_raised(error, name, context):
            raise
        traceback.print_exc()
        return ProbeRun(raised=describe_error(error))


def _all_raised(error: Exception, probe: str, context: Context) -> bool:
    """Ranks that raised alike are still in step and can go on. One that left a collective alone cannot."""
    errors = context.gather(f"raised-{probe}", describe_error(error), _IN_STEP_SECONDS)
    return errors is not None and len(set(errors)) == 1
