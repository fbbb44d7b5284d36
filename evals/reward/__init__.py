"""The reward for training a prover: guards, then several judges, then the minimum."""
