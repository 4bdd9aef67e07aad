"""Rendering of results: terminal, JUnit XML, Markdown, HTML and spreadsheet."""
