"""Translation, with a Transformer or with GNMT."""
