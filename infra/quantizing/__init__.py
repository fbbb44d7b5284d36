"""INT4 experts with FP8 activations for Hopper GPUs, made by llm-compressor from a run's transcripts."""
