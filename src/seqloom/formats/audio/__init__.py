"""Recordings, the corpora that list them, and transcripts with their times."""
