"""Running an experiment's cells, and comparing runs."""
