"""The schema of the settings, how a recipe and overrides become settings, and what may change."""
