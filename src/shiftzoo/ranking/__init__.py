"""Ranking of the zoo by successive halving, and the assignment of roles."""
