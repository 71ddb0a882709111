"""Plain `torch.nn` models, each a list of stages."""
