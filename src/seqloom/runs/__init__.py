"""What a run keeps on disk: its folder, weights, checkpoints and events."""
