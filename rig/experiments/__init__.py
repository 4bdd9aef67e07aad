"""Operations built on runs: sweeps, shrinking, stress searches, re-evaluation, calibration and personas."""
