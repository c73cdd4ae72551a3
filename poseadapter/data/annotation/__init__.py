"""Generate the missing boxes, angles and captions of a dataset (section 4 of the paper)."""
