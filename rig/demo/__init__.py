"""A pipecat agent to test against, with optional injected faults."""
