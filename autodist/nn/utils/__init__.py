"""Tools that act on parameters and their gradients."""

from autodist.nn.utils.clipping import clip_grad_norm_

__all__ = ["clip_grad_norm_"]
