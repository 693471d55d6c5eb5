"""`harness conform`."""

from harness.case.case import find_case
from harness.cluster.pool import Pool
from harness.cluster.transport import World
from harness.report.terminal import say, show_table
from harness.runner.conformance import conformance
from harness.runner.options import Settings
from harness.runner.plan import check_selection
from harness.support.statuses import FAILED, INCOMPLETE, PASSED


def conform(name: str, settings: Settings, world: World | None) -> int:
    case = find_case(name)
    check_selection([case], settings)
    with Pool(world=world) as pool:
        results = pool.wait(conformance(case, pool, settings))
    for result in results:
        say(f"\n{case.name}[{result.cell.id}]", "bold")
        if result.skip:
            say(f"  Not run: {result.skip}.")
        else:
            show_table(("rule", ""), [(rule, f"FAIL: {x}" if x else "kept") for rule, x in result.rules.items()])
    if any(problem for result in results for problem in result.rules.values()):
        return FAILED
    return PASSED if any(result.rules for result in results) else INCOMPLETE
