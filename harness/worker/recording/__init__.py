"""What the reference is asked for a golden, one class a task."""

from harness.worker.recording.common import Recording
from harness.worker.recording.encoder import EncoderRecording
from harness.worker.recording.speech import SpeechRecording
from harness.worker.recording.text import TextRecording

RECORDINGS: dict[str, type[Recording]] = {
    "decoder": TextRecording,
    "encoder-decoder": TextRecording,
    "encoder": EncoderRecording,
    "speech": SpeechRecording,
}
