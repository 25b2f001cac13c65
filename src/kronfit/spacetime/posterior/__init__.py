"""The posterior of the linear predictor at any rows: moments, joint draws and totals."""
