"""Redaction and erasure of callers' personal data."""
