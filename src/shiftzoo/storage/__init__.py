"""The stored formats of runs and features directories."""
