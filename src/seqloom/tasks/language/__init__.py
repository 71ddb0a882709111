"""Language models over words, characters and subwords."""
