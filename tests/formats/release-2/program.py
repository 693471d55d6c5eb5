"""Uses what the second release added to the public names. It was run there, and has to keep running.

Its arguments are the variants of the engines that come as extras, where they are installed.
"""

import dataclasses
import sys

import harness
import harness.protocol

variants = ["mine", "defective", "ct2", *sys.argv[1:]]
results = harness.run_cases("bert", "llama", variants=variants, frozen=True, device="cpu", report_dir="out")
results.assert_passed()

verdicts = [cell.verdict for cell in results.cells]
assert verdicts == ["pass", "pass", "xfail", "pass", "pass"] + ["pass", "pass"] * len(sys.argv[1:]), verdicts
(stored,) = harness.load_results("report").cells
assert (stored.variant, stored.verdict, stored.reason) == ("defective", "xfail", results.cells[2].reason)
assert harness.Cell(**dataclasses.asdict(results.cells[0])).rehearsed is False
assert "rehearsed" in results.to_dataframe().columns
assert "Precision" in harness.protocol.__all__

try:
    harness.check("nobody/nothing", "nowhere", engine="ctranslate2", max_new_tokens=4, tokenizer=".", report_dir="out")
except harness.HarnessError as error:
    sys.exit("nowhere" not in str(error))
sys.exit("a missing folder was no error")
