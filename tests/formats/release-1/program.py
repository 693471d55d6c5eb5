"""Uses every name that the first release exported. It was run there, and has to keep running."""

import dataclasses
import sys

import harness
import harness.protocol

options = {"ranks": 1, "dtypes": "fp32", "variants": ["mine", "ct2"], "device": "cpu", "timeout": 120, "goldens": None}
results = harness.run_cases(
    "bare", "cases/fault-mistral-window.toml", frozen=True, strict=True, report_dir="out", **options
)
results.assert_passed()
assert isinstance(results, harness.Results) and results.exit_status == 0
assert [(cell.variant, cell.verdict, cell.failed) for cell in results.cells] == [
    ("mine", "pass", False),
    ("ct2", "xfail", False),
]
assert harness.load_results("out").cells == results.cells
assert list(results.to_dataframe().columns[:7]) == [
    "case",
    "variant",
    "dtype",
    "ranks",
    "device",
    "miniature",
    "verdict",
]

fields = "case variant dtype ranks device miniature verdict failed reason link "
fields += "budget_used kl changed_tokens seconds versions"
first = dataclasses.asdict(results.cells[0])
assert harness.Cell(**{name: first[name] for name in fields.split()}) == results.cells[0]
for name in "Backend EncoderBackend Encoding Generation Load Loaded Request Search SpeechBackend Unsupported".split():
    assert hasattr(harness.protocol, name)

try:
    harness.check("nobody/nothing", "nowhere", revision="main", long_cap=128, trust_remote_code=False, report_dir="out")
except harness.HarnessError:
    sys.exit(0)
sys.exit("a missing folder was no error")
