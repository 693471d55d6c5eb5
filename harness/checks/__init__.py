"""The checks. Each lives in one file or folder, with its probes, its part of the golden and its messages."""

from harness.checks.audit import Audit
from harness.checks.controls import Controls
from harness.checks.decoding.check import Decoding
from harness.checks.encoder import EncoderOutputs
from harness.checks.graph import Activations, Overflow, Unoptimized
from harness.checks.images.check import Images
from harness.checks.images.own_processor import OwnProcessor
from harness.checks.images.tower_file import TowerFile
from harness.checks.logits import LongInputs, ShortInputs
from harness.checks.merges import HalfMerges
from harness.checks.quality.distance import Distance
from harness.checks.quality.limits import Limits
from harness.checks.quality.outputs import VisibleOutputs
from harness.checks.quality.sizes import OutputSize
from harness.checks.reach import Reach
from harness.checks.routes import ExpertRouting, OwnRoutes
from harness.checks.serving.adapters import Adapters
from harness.checks.serving.boundaries import Boundaries, HeavyBoundaries
from harness.checks.serving.consistency import Consistency, OneRankLogProbs
from harness.checks.serving.conversations import Conversations
from harness.checks.serving.defaults import Defaults
from harness.checks.serving.encoders import Encoders
from harness.checks.serving.logprobs import LogProbs
from harness.checks.serving.long_answers.check import LongAnswers
from harness.checks.serving.parsing.check import Parsing
from harness.checks.serving.parsing.puppetry import Puppetry
from harness.checks.serving.parsing.response_format import ResponseFormat
from harness.checks.serving.requests import Requests
from harness.checks.serving.served_template import ServedTemplate
from harness.checks.serving.served_weights import ServedWeights
from harness.checks.serving.signatures import Signatures
from harness.checks.serving.truncation import Truncation
from harness.checks.settings import Settings
from harness.checks.sharding.agreement import RanksAgree
from harness.checks.sharding.experts import ExpertDispatch
from harness.checks.sharding.proof import Sharded
from harness.checks.sharding.stages import Stages
from harness.checks.speech.check import Speech
from harness.checks.tokenizer import Tokenizer
from harness.checks.weights import Weights
from harness.core.check import Check

# In the order in which they are recorded, asked and judged. A check can read the findings of those before it.
CHECKS: list[Check] = [
    Audit(),
    ShortInputs(),
    OwnRoutes(),
    Unoptimized(),
    Overflow(),
    Activations(),
    Decoding(),
    Speech(),
    EncoderOutputs(),
    LongInputs(),  # late, since a long request can spoil those after it
    Reach(),
    Requests(),
    ServedTemplate(),
    Conversations(),
    LogProbs(),
    Signatures(),
    Defaults(),
    Consistency(),
    Puppetry(),
    Parsing(),
    ResponseFormat(),
    Boundaries(),
    HeavyBoundaries(),
    LongAnswers(),
    Adapters(),
    Encoders(),
    Truncation(),  # its prompt can push all others out of a server's cache
    ExpertRouting(),  # after every check that adds inputs or runs the routers
    Sharded(),
    Stages(),
    RanksAgree(),
    OneRankLogProbs(),
    Tokenizer(),
    Weights(),
    ExpertDispatch(),
    Settings(),
    OwnProcessor(),
    TowerFile(),
    Images(),  # after the settings, which say whether the reference has a tower
    HalfMerges(),
    Controls(),
    ServedWeights(),
    VisibleOutputs(),
    Distance(),
    OutputSize(),
    Limits(),
]
