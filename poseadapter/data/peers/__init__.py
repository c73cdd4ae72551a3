"""Conversion of other projects' layouts and benchmarks to layout files."""
