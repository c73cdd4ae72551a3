"""Benchmarks of PoseAdapter against diffusers baselines."""
