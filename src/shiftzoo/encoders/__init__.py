"""The model catalogue, weights, loaders and preprocessing, and the backends that run an encoder."""
