"""The command line: it parses arguments, calls the Python API, and prints the results."""
