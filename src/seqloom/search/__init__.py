"""Search and sampling, behind narrow step interfaces."""
