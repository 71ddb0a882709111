"""What makes the layers fast. Each fast path has a plain reference, which the tests compare."""
