"""I/O primitives: output directories, atomic writes, journals, fingerprints, images and Hub downloads."""
