"""The ways in which a loaded model is exercised. A fault can live in any one of them alone."""

from harness.probes.common import Probes
from harness.probes.encoder import EncoderProbes
from harness.probes.speech import SpeechProbes
from harness.probes.text import TextProbes

PROBES: dict[str, type[Probes]] = {
    "decoder": TextProbes,
    "encoder-decoder": TextProbes,
    "encoder": EncoderProbes,
    "speech": SpeechProbes,
}
