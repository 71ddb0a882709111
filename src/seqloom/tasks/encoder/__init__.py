"""BERT's encoder: pre-training it, and labelling texts and words with it."""
