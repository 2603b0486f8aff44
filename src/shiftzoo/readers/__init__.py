"""Readers that turn directories, tables and arrays into a `Dataset` or `Inputs`."""

from shiftzoo.readers.dispatch import read_dataset, read_inputs
