"""Training: the objective of section 3.4, data loading, caching, checkpointing and distributed execution."""
