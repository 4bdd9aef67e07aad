"""Static analysis of an agent's system prompt."""
