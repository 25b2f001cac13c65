"""Maximising a smooth objective within bounds. Nothing here knows what a GLMM is."""
