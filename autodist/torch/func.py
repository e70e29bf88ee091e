"""PyTorch's function transforms. None is built; code that only imports this module still runs."""
