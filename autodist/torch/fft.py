"""PyTorch's Fourier transforms. None is built; code that only imports this module still runs."""
