"""Proofs whose correctness is known, read from the layouts that they are published in."""
