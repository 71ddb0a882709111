"""The names of a translator's files, which are known without loading what reads them."""

CATALOGUE_SUFFIXES = (".po", ".pot", ".xlf", ".xliff", ".sdlxliff", ".mqxliff")
BILINGUAL_SUFFIXES = (".tmx", *CATALOGUE_SUFFIXES)
