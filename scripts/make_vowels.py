"""Write rig/speech/vowels.txt: the cepstral centroids against which `vowel_scale` is estimated."""

from pathlib import Path

import numpy as np
from scipy.cluster.vq import kmeans2

from rig.speech.audio_quality import RATE, compute_cepstra, compute_spectra
from rig.speech.tts import synthesize

SCRIPTS_DIRECTORY = Path(__file__).parent
VOICES = {"en_US-bryce-medium": 1, "en_US-john-medium": 1, "en_US-kristin-medium": 1.15}

cepstra = []
for voice, scale in VOICES.items():
    texts = (SCRIPTS_DIRECTORY / "agent_replies.txt").read_text().splitlines()[6:14]
    spectra, is_loud = compute_spectra(
        np.concatenate([synthesize(text, voice).resample(RATE).samples for text in texts])
    )
    cepstra.append(compute_cepstra(spectra[is_loud][::3], scale))
centres, _ = kmeans2(np.concatenate(cepstra), 48, seed=0, minit="++")
centres /= np.linalg.norm(centres, axis=1, keepdims=True)
np.savetxt(
    SCRIPTS_DIRECTORY.parent / "rig/speech/vowels.txt",
    centres,
    "%.2f",
    header="Made by scripts/make_vowels.py",
)
