"""A random term as numbers: its prior on a grid of cells, and the map from cells to rows."""
