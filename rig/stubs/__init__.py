"""Stubs for the agent's tools, with injected latency and faults."""
