"""Judging fits against data and each other: comparison, validation and separability."""
