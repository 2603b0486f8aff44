"""Summaries, tables, figures and HTML reports: read-only views of the results."""
