"""SmolLM2-135M-Instruct in each scheme, from the real quantizers: sound, and with faults of each kind and size.

python -m benchmarks.checkpoints FOLDER      writes its table into docs/figures.md

Quantized folders that FOLDER has are used again. "GPTQ-native" is taken only if it is there: tests/quantize.py makes
it in an environment that has GPTQModel. On two cores that takes GPTQMODEL_CPU_WORKERS=2.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.common import a_few_at_a_time, publish, run_case, table
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.report.model import CellResult
from harness.runner.check import case_for_check
from harness.weights.comparison import TensorComparison
from harness.weights.inspection import Inspection
from harness.weights.judge import judge_weights
from tests.models import SMOLLM2
from tests.planted import schemes
from tests.planted.schemes import edited

SCHEMES = ("FP8", "W8A8", "W4A16", "GPTQ", "AWQ", "NF4")
UP = "model.layers.17.mlp.up_proj"
# Each size of a fault goes into a layer of its own.
SIZES = dict(enumerate((0.005, 0.01, 0.02, 0.05, 0.1, 0.2), 13))


async def check(
    reference: Path, folder: Path, pool: Pool, settings: Settings, *, static: bool = True
) -> tuple[list[CellResult], list[TensorComparison]]:
    asked = CheckOptions(reference=str(reference), converted=folder, static=static)
    ran = await run_case(case_for_check(asked, pool, settings), pool, settings)
    for cell in ran.cells:
        print(reference.name, folder.name, cell.dtype, cell.verdict, cell.reason[:200], sep=" | ", flush=True)
    examined = await (await ran.run.open(ran.prepared.plan[0].cell)).with_files_examined()
    return ran.cells, list(examined.observation(Inspection).tensors)


def smallest(tensors: list[TensorComparison], ending: str) -> str:
    """From which on every size is seen."""
    own = {size: [x for x in tensors if x.name == f"model.layers.{layer}.{ending}"] for layer, size in SIZES.items()}
    missed = max((size for size, x in own.items() if not judge_weights(x).verdict.is_fault), default=0)
    return next((f"{size:.1%}" for size in own if size > missed), "none")


async def row(sound: Path, source: Path, scratch: Path, pool: Pool, settings: Settings) -> list[str]:
    async def planted(folder: Path) -> tuple[list[CellResult], list[TensorComparison]]:
        found = await check(source, folder, pool, settings)
        shutil.rmtree(folder)
        return found

    cells, tensors = await check(source, sound, pool, settings, static=False)
    ladder = [schemes.scales_times(f"model.layers.{layer}.mlp.up_proj", 1 + size) for layer, size in SIZES.items()]
    _, scaled = await planted(edited(sound, scratch / f"{sound.name}-ladder", *ladder))
    (scales,), _ = await planted(edited(sound, scratch / f"{sound.name}-scales", schemes.scales_times(UP, 1.1)))
    (order,), _ = await planted(edited(sound, scratch / f"{sound.name}-order", schemes.packed_backwards(UP)))
    (listed,), _ = await planted(schemes.listed_as_unquantized(sound, scratch / f"{sound.name}-list", UP))
    (base,), tuned = await check(scratch / "tuned", sound, pool, settings)
    named = {
        f"{UP}.weight is scaled by": scales,
        f"{UP}.weight has its packed values in the wrong order": order,
        f"{UP}.weight is quantized, and quantization_config lists": listed,
        "another checkpoint of the same architecture": base,
    }
    return [
        sound.name,
        "; ".join(f"{x.verdict}, {x.used or 0:.0%}" for x in cells),
        f"{cells[-1].kl or 0:.2g}",
        f"{max(x.output_error / x.plain_output_error for x in tensors if x.plain_output_error):.2f}",
        f"{sum(cell.failed and words in cell.reason for words, cell in named.items())} of {len(named)}",
        smallest(scaled, "mlp.up_proj.weight"),
        smallest(tuned, "self_attn.q_proj.weight"),
    ]


def main(folder: Path) -> None:
    source = Path(snapshot_download(**SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    if missing := [scheme for scheme in SCHEMES if not (folder / scheme).exists()]:
        schemes.quantize(source, folder, *missing)
    made = [folder / scheme for scheme in (*SCHEMES, "GPTQ-native") if (folder / scheme).exists()]
    with tempfile.TemporaryDirectory() as name, Pool(2) as pool:
        scratch, settings = Path(name), Settings(ranks=1, device="cpu", report_dir=Path(name, "report"))
        tuning = [schemes.fine_tuned(size, (f".{layer}.self_attn.q_proj.weight",)) for layer, size in SIZES.items()]
        edited(source, scratch / "tuned", *tuning)
        rows = pool.wait(a_few_at_a_time([row(x, source, scratch, pool, settings) for x in made], 2))
    header = ["Scheme", "Sound cells, share of the limit", "KL", "Worst layer against plain rounding"]
    header += ["Faults named", "Smallest error of scales seen", "Smallest fine-tune seen"]
    publish("figures.md", "schemes", table(header, rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
