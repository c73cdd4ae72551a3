"""One reader for each dataset source. Readers load no model and never modify their source."""
