"""The ops that optimizers and clipping are made of."""
