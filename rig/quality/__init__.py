"""Quality metrics of production calls, and the operations report."""
