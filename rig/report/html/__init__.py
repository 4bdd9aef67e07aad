"""HTML rendering of calls and runs, shared by the single-file report and the console."""
