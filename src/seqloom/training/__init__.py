"""The trainer, with its state, optimisers and schedules. It names no task and no model."""
