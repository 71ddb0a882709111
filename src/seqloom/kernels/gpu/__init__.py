"""What a GPU does in place of the CPU's loops: PyTorch's operators, fused by its compiler."""
