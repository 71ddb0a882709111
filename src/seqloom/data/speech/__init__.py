"""Kaldi tables, HTK files and audio."""
