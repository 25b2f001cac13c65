"""Users' tables in memory: their columns read as numbers, labels, times or graphs."""
