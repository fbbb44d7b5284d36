"""Training a prover, a verifier or a fixer. Only ``trainers`` and what it loads need the extra ``train``."""
