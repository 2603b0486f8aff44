"""The domain generalization methods."""
