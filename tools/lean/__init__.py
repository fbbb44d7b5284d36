"""Running Lean: feedback on a file, and the judge of a proof."""
