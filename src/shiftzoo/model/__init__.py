"""The run: its ensemble, OOD detector, site adapter and results, and inference with them."""
