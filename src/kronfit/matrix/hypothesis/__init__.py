"""Tests of a factor's structure and of separability, with their power."""
