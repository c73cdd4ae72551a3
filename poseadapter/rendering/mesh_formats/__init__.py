"""Readers that convert each mesh file format to a list of `MeshPart`."""
