"""Matrix- and tensor-valued samples: the Kronecker covariance MLE and whether it exists."""
