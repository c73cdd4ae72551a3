"""The page on which a dataset is reviewed."""
