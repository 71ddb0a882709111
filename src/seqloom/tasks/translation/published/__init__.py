"""T5, Marian, M2M-100 and NLLB, on the blocks of our own Transformer."""
