"""The task `embed`: learning vectors from pairs of texts."""
