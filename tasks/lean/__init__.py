"""Steps that work with Lean."""
