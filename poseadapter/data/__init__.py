"""The dataset format, source readers, annotation and curation."""
