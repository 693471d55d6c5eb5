"""The grid of verdicts."""

from harness.report.grid import grids, in_grid
from harness.report.model import CellResult


def cell(variant, dtype, ranks=1, parallel=None, verdict="pass", **more):
    fixed = {"case": "x", "device": "cpu", "miniature": False, "versions": {}, "reason": "", "precision": dtype}
    return CellResult(variant=variant, dtype=dtype, ranks=ranks, parallel=parallel, verdict=verdict, **fixed | more)


def table(*cells):
    (grid,) = grids(cells)
    return [[*grid.headings, *grid.columns], *([*names, *map(in_grid, row)] for names, row in grid.rows)]


def test_variants_and_precisions_go_down_and_kinds_and_ranks_across():
    assert table(
        cell("a", "float32"),
        cell("a", "float32", 2, "pipeline", "tp-drift", failed=True),
        cell("a", "bfloat16", 4, "expert"),
        cell("b", "float32", 2, "tensor", rehearsed=True),
    ) == [
        ["variant", "precision", "1 rank", "tensor ×2", "expert ×4", "pipeline ×2"],
        ["a", "float32", "pass", "", "", "FAIL tp-drift"],
        ["a", "bfloat16", "", "", "pass", ""],
        ["b", "float32", "", "pass, rehearsed", "", ""],
    ]


def test_a_matrixs_versions_stay_together_within_a_variant():
    cells = [cell(name, "float32", asked={"engine": version}) for version in ("1", "2") for name in "ab"]
    assert [row[:3:2] for row in table(*cells)] == [["variant", "engine"], *map(list, ("a1", "a2", "b1", "b2"))]
