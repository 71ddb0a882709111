"""Kaldi's ways to name and store data, which both speech tasks read."""
