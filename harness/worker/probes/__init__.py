"""The ways in which a loaded model is exercised. A fault can live in any one of them alone."""

from harness.worker.probes.common import Probes
from harness.worker.probes.encoder import EncoderProbes
from harness.worker.probes.speech import SpeechProbes
from harness.worker.probes.text import TextProbes

PROBES: dict[str, type[Probes]] = {
    "decoder": TextProbes,
    "encoder-decoder": TextProbes,
    "encoder": EncoderProbes,
    "speech": SpeechProbes,
}
