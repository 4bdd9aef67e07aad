"""Text processing: verbalization for TTS, normalization and phrase matching."""
