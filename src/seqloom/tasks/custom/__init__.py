"""The user's own model, loss and examples as a task, for `seqloom.fit`."""
