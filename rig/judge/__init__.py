"""Pure functions of a Call: checks, detectors, scoring and the verdict."""
