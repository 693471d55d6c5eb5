"""The scalars of model.bin that only some converters write."""

import numpy as np

from tests.families import FAMILIES
from tests.helpers import unexamined
from tests.planted.checkpoints import rewrite_model

GEMMA2 = FAMILIES["gemma2"]
OF_A_FULL_LAYER = "decoder/layer_1/self_attention/absolute_window"


def test_gemmas_absolute_window_has_to_go_with_its_layers_window(run, copy_of):
    sound, changed = copy_of(GEMMA2, "sound"), copy_of(GEMMA2, "changed")
    rewrite_model(changed, lambda tensors: tensors.update({OF_A_FULL_LAYER: np.int8(1)}))
    variants = {x.name: {"backend": "ctranslate2", "path": str(x)} for x in (sound, changed)}
    passed, other = run(GEMMA2, variants).cells
    assert passed.verdict == "pass", passed.reason
    assert (other.verdict != "pass", f"model.bin: {OF_A_FULL_LAYER}" in unexamined(other)) == (True, True)
