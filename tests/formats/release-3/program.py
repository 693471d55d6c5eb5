"""Uses the cases, goldens and reports that the third release stored. It was run there, and has to keep running."""

import harness

results = harness.run_cases("experts", "gelu", frozen=True, device="cpu", max_memory="8GiB", report_dir="out")
stored = harness.load_results("report")

expected = [("pass", ""), ("pass", ""), ("xfail", ""), ("drift", "graph"), ("over-limit", ""), ("skip", "")]
for each in (results, stored):
    assert ([(cell.verdict, cell.link) for cell in each.cells], each.exit_status) == (expected, 1), each.cells
    assert each.to_dataframe()["kl"][1] > 0 and each.cells[3].budget_used > 1

(served,) = harness.load_results("server-report").cells
assert (served.device, served.verdict, served.link) == ("server", "mismatch", "request"), served
