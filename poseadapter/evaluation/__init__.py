"""Metrics that score images against their layouts (section 5 of the paper)."""
