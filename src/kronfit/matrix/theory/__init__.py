"""What a shape and a sample size allow, before any data are seen."""
