"""The description of a model's features, and access to them from stored matrices or by cached extraction."""
