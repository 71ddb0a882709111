"""Whole layers as single compiled calls, for models that only answer."""
