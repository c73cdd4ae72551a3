"""Image annotation models, used for building datasets and for evaluation."""
