"""One call in progress: its session, pacer and playout."""
