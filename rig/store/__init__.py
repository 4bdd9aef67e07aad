"""Persistence of runs, calls and derived data in SQLite or PostgreSQL."""
