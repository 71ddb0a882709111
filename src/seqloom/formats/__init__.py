"""From bytes to records and back. Nothing here knows a task, a setting or a tensor."""
