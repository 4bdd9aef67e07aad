"""The rig command."""

import gc

# At the default threshold, garbage collection takes a tenth of startup time, and more of a large import.
gc.set_threshold(20_000)
