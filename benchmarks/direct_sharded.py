"""One folder on N ranks against the same folder on one. It shares only the stand-in library with the harness.

python direct_sharded.py FOLDER OUTPUT [STAND_IN]      saves rank 0's output for one batch of random ids
"""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

folder, output, *library = sys.argv[1:]
stand_in = ctypes.CDLL(library[0], ctypes.RTLD_GLOBAL) if library else None

import ctranslate2  # noqa: E402

if stand_in:
    (wheel,) = Path(ctranslate2.__file__).parents[1].glob("ctranslate2.libs/libctranslate2*")
    assert not stand_in.stand_in_attach(bytes(wheel), True)
tokens = json.loads(next(Path(folder).glob("*vocabulary.json")).read_text())
rows = [[tokens[i] for i in row] for row in np.random.default_rng(0).integers(8, 400, (3, 20))]
with Path(folder, "model.bin").open("rb") as file:
    spec = file.read(40)
if b"DecoderSpec" in spec:
    values = ctranslate2.Generator(folder, intra_threads=1).forward_batch(rows, return_log_probs=True)
elif b"EncoderSpec" in spec:
    values = ctranslate2.Encoder(folder, intra_threads=1).forward_batch(rows).last_hidden_state
else:
    values = [result.log_probs for result in ctranslate2.Translator(folder, intra_threads=1).score_batch(rows, rows)]
if ctranslate2.MpiInfo.getCurRank() == 0:
    np.save(output, np.array(values))
