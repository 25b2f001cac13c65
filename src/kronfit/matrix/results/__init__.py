"""What users see of an estimate or a verdict: tables, intervals and the saved state."""
