"""From a formula and a table to arrays: the design matrix and each random term's points."""
