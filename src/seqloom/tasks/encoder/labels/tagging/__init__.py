"""What only `tag` needs: its corpora, its words, and the trained tagger."""
