"""Lean statements, and what Lean says of a proof."""
