"""Opening published encoders, and exporting ours."""
