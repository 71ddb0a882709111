"""The two encoder-decoders."""
