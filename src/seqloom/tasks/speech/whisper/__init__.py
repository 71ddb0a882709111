"""Whisper (Radford et al., 2022), tuned and run at each recording's own length."""
