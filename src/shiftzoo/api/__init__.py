"""The public functions and classes, which validate arguments and call the pipeline."""
