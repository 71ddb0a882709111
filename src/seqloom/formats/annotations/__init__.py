"""Files that say what is said when in a long recording: ELAN's, Praat's, and subtitles."""
