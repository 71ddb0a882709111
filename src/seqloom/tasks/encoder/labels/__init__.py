"""A label for each text, or for each word, from BERT's encoder."""
