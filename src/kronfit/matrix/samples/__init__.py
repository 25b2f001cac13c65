"""The user's samples, their mean model and residuals, and the passes over them."""
