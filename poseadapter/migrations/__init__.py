"""Readers for data stored by earlier releases, with one module for each stored format."""
