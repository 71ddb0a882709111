"""The task `bert`: masked tokens and next sentences."""
