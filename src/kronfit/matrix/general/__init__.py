"""Fits with structured factors, missing entries, heavy tails or shrinkage."""
