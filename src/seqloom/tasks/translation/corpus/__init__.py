"""From the files of a parallel corpus to its batches."""
