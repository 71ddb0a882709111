"""The one training loop and its parts. Nothing here knows a task by name."""
