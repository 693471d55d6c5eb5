"""Whisper: transcripts, language detection, and whole recordings."""
