"""A puppet: a Llama of one layer that says the token `DISTANCE` places back, with any tokenizer and template.

A script at that place in a user's message becomes its answer, and goes through the server's own grammar, parser and
stream. Each embedding holds a random code of ±1, and one constant channel. Queries and keys read only the constant.
The query is turned back by the distance, so that RoPE's score peaks there. Values copy the code to other channels,
and the head reads those.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from harness.golden import stream
from harness.instances.server.dialect import Dialect

DISTANCE = 256
HEAD = 64  # the width of its one head, and of a code. Among 250,000 codes, no other matches one in over 46 signs.
WIDTH, FEED_FORWARD, CONTEXT, ROPE_BASE, EPSILON = 160, 32, 8192, 10_000.0, 1e-6
_SCORE = 16  # that each frequency adds at the peak. The next position is then 17 nats behind.
_SHARPNESS = 2  # of its logits, so that no default penalty changes its choice

Matrix = NDArray[np.float32]


class Puppets(Protocol):
    """The capability to start the same server again, with the same flags for parsing, on a puppet."""

    def start(self) -> AbstractContextManager[Dialect]: ...


@dataclass(frozen=True)
class PuppetWeights:
    """Its norms' weights are ones, and its feed-forward's are zeros."""

    embeddings: NDArray[Any]
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    head: NDArray[Any]


def puppet_weights(vocabulary: int, *, interleaved: bool) -> PuppetWeights:
    """`interleaved`: RoPE turns neighbouring channels together, and not the two halves of a head."""
    codes = stream.signs("puppet", vocabulary * HEAD).reshape(vocabulary, HEAD)
    embeddings, head = (np.zeros((vocabulary, WIDTH), np.float16) for _ in range(2))
    embeddings[:, :HEAD], embeddings[:, HEAD], head[:, -HEAD:] = codes, 1, _SHARPNESS * codes
    query, key, value = (np.zeros((HEAD, WIDTH), np.float32) for _ in range(3))
    output, unnormed = np.zeros((WIDTH, HEAD), np.float32), math.sqrt((HEAD + 1) / WIDTH)
    value[:, :HEAD], output[-HEAD:] = unnormed * np.eye(HEAD), np.eye(HEAD)

    # The next token is chosen at the position before it.
    angles = -(DISTANCE - 1) * ROPE_BASE ** (-np.arange(HEAD // 2) / (HEAD // 2))
    real, imaginary = (slice(0, None, 2), slice(1, None, 2)) if interleaved else np.split(np.arange(HEAD), 2)
    size = unnormed * math.sqrt(_SCORE * math.sqrt(HEAD))
    query[real, HEAD], query[imaginary, HEAD], key[real, HEAD] = size * np.cos(angles), size * np.sin(angles), size
    return PuppetWeights(embeddings, query, key, value, output, head)
