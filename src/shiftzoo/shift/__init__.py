"""Measures of the distribution shift between domains, in the feature space of one model."""
