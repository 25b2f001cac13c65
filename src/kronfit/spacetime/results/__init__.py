"""What users see of a fit: tables, predictions, checks, residuals and the saved state."""
