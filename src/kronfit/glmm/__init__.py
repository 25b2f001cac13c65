"""Space-time GLMMs: formula -> design -> laplace -> optimise -> fit."""
