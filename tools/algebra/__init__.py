"""Running the algebra systems in the sandbox."""
