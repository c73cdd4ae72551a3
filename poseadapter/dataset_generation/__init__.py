"""Labelled datasets that a diffusion model generates and the evaluators check."""
