"""The console: pages and a JSON API over the store and the project's files."""
