"""Transports: the protocols over which the rig calls an agent. Each carrier has one module."""
