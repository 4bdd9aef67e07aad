"""The cases and scripted agents of `bench_held_out.py`. Do not read them while writing detectors."""
