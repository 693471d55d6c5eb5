"""What differs between two goldens of one case."""

import numpy as np

from harness.compare.limit import EXACT, float32_limit
from harness.compare.logits import times
from harness.golden.golden import Golden
from harness.golden.noise import rms
from harness.golden.sketch import FORCED


def what_moved(old: Golden, new: Golden) -> list[str]:
    then, now = old.provenance, new.provenance
    lines = [
        f"The {part} changed." for part, value in now.fingerprint.items() if then.fingerprint.get(part, value) != value
    ]
    lines += [
        f"{package} went from {then.versions[package]} to {version}."
        for package, version in now.versions.items()
        if then.versions.get(package, version) != version
    ]
    before = {(entry.kind, *entry.prompt): entry for entry in old.entries}
    pairs = [(before[key], entry) for entry in new.entries if (key := (entry.kind, *entry.prompt)) in before]
    if changed := [now.name for then, now in pairs if now.group == "text" and then.target != now.target]:
        lines.append(f"The output changed for {', '.join(changed)}.")
    if not (same := [(then, now) for then, now in pairs if then.target == now.target]):
        return [*lines, "No sequence is the same as before, so no log-probabilities can be compared."]
    moved = np.concatenate([now.sketch.values[:, FORCED] - then.sketch.values[:, FORCED] for then, now in same])
    noise = float32_limit(new).level([now.name for _, now in same], forced_only=True)
    ratio = float(rms(moved)) / noise.rms
    verdict = "which is rounding" if ratio <= EXACT.rms else "which is more than rounding"
    largest = np.abs(moved).max()
    return [*lines, f"Log-probabilities moved by up to {largest:.2g} nats: {times(ratio)} the noise, {verdict}."]
