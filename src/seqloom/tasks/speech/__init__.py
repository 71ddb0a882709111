"""Acoustic models for Kaldi, and CTC from audio."""
