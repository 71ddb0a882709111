"""Speech to text with CTC, straight from audio."""
