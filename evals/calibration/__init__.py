"""Measuring judges against labelled proofs."""
