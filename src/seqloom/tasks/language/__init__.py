"""Language models over words and over characters."""
