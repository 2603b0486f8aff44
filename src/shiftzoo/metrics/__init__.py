"""Scores, confidence intervals and label issues."""
