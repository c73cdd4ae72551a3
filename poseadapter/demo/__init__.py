"""The bundled miniature model: its weights and its training recipe."""
