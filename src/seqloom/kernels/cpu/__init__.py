"""Loops that Numba compiles for the CPU, and the matrix products that they are built on."""
