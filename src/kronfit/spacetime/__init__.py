"""Space-time GLMMs: from a formula to a fit, and the answers that a fit gives."""
