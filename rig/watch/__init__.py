"""The production watcher: ingestion, alarms, drift detection and scheduled reports."""
