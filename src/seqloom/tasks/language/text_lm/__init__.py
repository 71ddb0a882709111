"""The language model of raw text: a causal Transformer over byte pairs."""
