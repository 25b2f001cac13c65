"""Users' tables and arrays, output files, and saved fits."""
