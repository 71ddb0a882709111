"""The one way in which catalogues, documents and tables get their translations."""
