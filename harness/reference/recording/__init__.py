"""What the reference is asked for a golden, one class a task."""

from harness.reference.recording.common import Recording
from harness.reference.recording.encoder import EncoderRecording
from harness.reference.recording.speech import SpeechRecording
from harness.reference.recording.text import TextRecording

RECORDINGS: dict[str, type[Recording]] = {
    "decoder": TextRecording,
    "encoder-decoder": TextRecording,
    "encoder": EncoderRecording,
    "speech": SpeechRecording,
}
