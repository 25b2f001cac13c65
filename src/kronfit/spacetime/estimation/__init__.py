"""A model's parameters, its approximate likelihood, and the estimates that maximise it."""
