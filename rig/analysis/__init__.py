"""Analysis across stored runs: changes, the deploy gate and comparisons."""
