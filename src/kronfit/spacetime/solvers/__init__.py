"""Gaussian conditioning of the random terms on the rows, by whichever method is fastest."""
