"""The suite format: its models, and loading, validating, hashing and editing suite files."""
