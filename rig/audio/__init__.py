"""Signal processing: clips, levels, codecs, audio files, noise and line impairments."""
