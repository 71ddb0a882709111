"""Files to arrays, arrays to batches."""
