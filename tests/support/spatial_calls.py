"""Random calls of the spatial functions, and their comparison with PyTorch on any layout."""

import warnings
from typing import NamedTuple

import numpy as np
import torch

import autodist as ad
from tests.support import layouts, samples


class Call(NamedTuple):
    """Float arrays among `args` are differentiated, to `order`."""

    name: str
    args: tuple
    settings: dict
    order: int = 2

    def __repr__(self):
        shown = [f"array{a.shape}" if isinstance(a, np.ndarray) else repr(a) for a in self.args]
        return f"{self.name}({', '.join(shown)}, {self.settings})"


class Drawer:
    """Each public method draws a call, which PyTorch may refuse."""

    def __init__(self, rng):
        self.rng, self.count = rng, int(rng.integers(1, 4))

    def _ints(self, low, high, count=None):
        return tuple(self.rng.integers(low, high + 1, count or self.count).tolist())

    def _one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def _image(self, channels=None, batched=False, longest=7):
        batch = self._one((1,), (2,), (3,), (0,), (4,), (2,) if batched else ())
        rows = self._ints(1, longest if self.count < 3 else 5)
        return self.rng.normal(size=(*batch, channels or self._one(1, 2, 3), *rows))

    def _window(self):
        sizes = self._ints(1, 3)
        padding = tuple(int(self.rng.integers(size // 2 + 1)) for size in sizes)
        return sizes, self._one(None, self._ints(1, 3)), padding

    def convolution(self):
        groups, ins, outs = self._ints(1, 2, 3)
        transposed = self._one(False, True)
        shape = (groups * ins, outs) if transposed else (groups * outs, ins)
        weight = self.rng.normal(size=shape + self._ints(1, 3))
        bias = self._one(None, self.rng.normal(size=groups * outs))
        settings = {"stride": self._ints(1, 3), "padding": self._ints(0, 2), "groups": groups}
        settings["dilation"] = self._ints(1, 2)
        if transposed:
            settings["output_padding"] = tuple(self._one(0, s - 1) for s in settings["stride"])
        elif self._one(False, False, True):
            settings |= {"stride": 1, "padding": "same"}
        name = f"conv{'_transpose' * transposed}{self.count}d"
        return Call(name, (self._image(groups * ins), weight, bias), settings)

    def max_pool(self):
        image, (sizes, stride, padding) = self._image().round(), self._window()
        # With dilation a window can be all padding, and PyTorch then writes out of bounds.
        dilation = tuple(1 if width else self._one(1, 2) for width in padding)
        settings = {"ceil_mode": self._one(False, True), "return_indices": True}
        return Call(f"max_pool{self.count}d", (image, sizes, stride, padding, dilation), settings)

    def avg_pool(self):
        sizes, stride, padding = self._window()
        flags = self._one(False, True), self._one(False, True)
        settings = {"divisor_override": self._one(None, None, 3)} if self.count > 1 else {}
        args = self._image(), sizes, stride or sizes, padding, *flags
        return Call(f"avg_pool{self.count}d", args, settings)

    def lp_pool(self):
        sizes, stride, _ = self._window()
        sizes = sizes[0] if self.count == 1 else sizes
        args = abs(self._image()), self._one(1, 2, 3.5, np.inf), sizes, stride
        return Call(f"lp_pool{self.count}d", args, {"ceil_mode": self._one(False, True)})

    def adaptive_pool(self):
        sizes = self._one(1, self._ints(1, 8), self._ints(1, 3))
        if self._one(False, True):
            return Call(f"adaptive_avg_pool{self.count}d", (self._image(), sizes), {})
        return Call(f"adaptive_max_pool{self.count}d", (self._image().round(), sizes, True), {})

    def fractional_pool(self):
        self.count = self._one(2, 3)
        image = self._image(batched=True, longest=9).round()
        draws = self.rng.random((*image.shape[:2], self.count))
        args = image, self._ints(1, 2), self._ints(1, 3), None, True, draws
        return Call(f"fractional_max_pool{self.count}d", args, {}, order=0)

    def unpool(self):
        shape = self._image(longest=3).shape
        places = np.prod(shape[-self.count :]) * 2**self.count
        ids = self.rng.integers(places, size=shape)
        # As after a pool, elements that name one place are equal.
        values = np.sin(ids + self.rng.normal(size=shape[: -self.count] + (1,) * self.count))
        return Call(f"max_unpool{self.count}d", (values, ids, 2), {})

    def interpolate(self):
        linear = ("linear", "bilinear", "trilinear")[self.count - 1]
        planar = ["bicubic", "bicubic", "lanczos"] * (self.count == 2)
        mode = self._one("nearest", "nearest-exact", "area", linear, linear, *planar)
        settings = {"mode": mode}
        if mode in (linear, *planar):
            settings["antialias"] = mode == "lanczos" or (
                self.count == 2 and self._one(False, True)
            )
            settings["align_corners"] = mode != "lanczos" and self._one(False, True)
        image = self._image(batched=True)
        sizes, scales = self._ints(2, 12), tuple(n / 8 for n in self._ints(3, 24))
        # PyTorch's own gradient is off if a scale's fraction is lost on a length that stays or
        # doubles, and its antialiasing goes wrong on an image that becomes one pixel wide.
        scaled = [(old, int(old * scale), scale) for old, scale in zip(image.shape[2:], scales)]
        sound = all(new not in (old, 2 * old) or new == old * s for old, new, s in scaled)
        if sound and scaled[-1][1] > 1:
            settings |= {"scale_factor": scales, "recompute_scale_factor": self._one(None, True)}
        else:
            settings["size"] = sizes
        return Call("interpolate", (image,), settings, order=1)

    def pad(self):
        mode = self._one("constant", "reflect", "replicate", "circular")
        value = 1.5 if mode == "constant" else None
        widths = self._ints(self._one(0, -1), 3, 2 * self.count)
        return Call("pad", (self._image(), widths, mode, value), {})

    def patches(self):
        self.count = 2
        image = self._image()
        window = self._ints(1, 3), self._ints(1, 2), self._ints(0, 2), self._ints(1, 3)
        if self._one(False, True):
            return Call("unfold", (image, *window), {})
        shape = torch.nn.functional.unfold(torch.tensor(image), *window).shape
        return Call("fold", (self.rng.normal(size=shape), image.shape[-2:], *window), {})

    def shuffle(self):
        self.count, factor = 2, self._one(1, 2, 3)
        name = self._one("pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
        image = self._image(factor**2 * self._one(1, 2), batched=True)
        if name == "pixel_unshuffle":
            image = self.rng.normal(size=(*image.shape[:2], factor * 3, factor * 2))
        return Call(name, (image, factor), {})

    def grid_sample(self):
        self.count = self._one(2, 2, 3)
        image = self._image(batched=True)
        grid = self.rng.normal(size=(len(image), *self._ints(1, 3), self.count)) * self._one(1, 3)
        mode = self._one("bilinear", "nearest", "bicubic" if self.count == 2 else "bilinear")
        args = image, grid, mode, self._one("zeros", "border", "reflection"), self._one(False, True)
        return Call("grid_sample", args, {}, order=1)

    def affine_grid(self):
        self.count, batch = self._one(2, 3), self._one(1, 3)
        theta = self.rng.normal(size=(batch, self.count, self.count + 1))
        return Call(
            "affine_grid", (theta, (batch, 2, *self._ints(1, 4)), self._one(False, True)), {}
        )

    def norm(self):
        image = self._image(self._one(2, 5), batched=True)
        affine = [self._one(None, self.rng.normal(size=image.shape[1])) for _ in range(2)]
        return self._one(
            Call("instance_norm", (image, None, None, *affine), {}),
            Call("local_response_norm", (image, self._one(1, 2, 3, 6), 0.7), {}),
            Call("normalize", (image, self._one(1, 2, 3.0)), {"dim": self._one(1, -1, (0, 1))}),
        )


FAMILIES = [name for name in vars(Drawer) if name[0] != "_"]


def _results(functions, grad, constant, place, call):
    args = [place(a) if isinstance(a, np.ndarray) else a for a in call.args]
    inputs = [x for x, a in zip(args, call.args) if getattr(a, "dtype", None) == "float64"]
    inputs = inputs if call.order else inputs[:1]
    for x in inputs:
        x.requires_grad = True
    outputs = getattr(functions, call.name)(*args, **call.settings)
    found = list(outputs) if isinstance(outputs, tuple) else [outputs]
    level, rng = found[:1], np.random.default_rng(1)
    for _ in range(max(call.order, 1)):
        terms = [(y * constant(rng.normal(size=y.shape))).sum() for y in level]
        terms = [term for term in terms if term.requires_grad]
        grads = [None] * len(inputs)
        if terms:
            grads = grad(sum(terms[1:], terms[0]), inputs, create_graph=True, allow_unused=True)
        level = [constant(np.zeros(x.shape)) if g is None else g for x, g in zip(inputs, grads)]
        found += level
    return found


def drawn(family, seed):
    """A call that PyTorch takes, and PyTorch's outputs and gradients for it."""
    rng = samples.generator(family, seed)
    for _ in range(200):
        try:
            with warnings.catch_warnings(action="ignore"):
                call = getattr(Drawer(rng), family)()
                found = _results(
                    torch.nn.functional, torch.autograd.grad, *[torch.tensor] * 2, call
                )
        except (RuntimeError, ValueError, IndexError):
            continue
        return call, [each.numpy(force=True) for each in found]
    raise AssertionError(f"PyTorch took no call of {family}")


def compare(call, expected, mesh_name=None, seed=0):
    """Asserts that the call gives what is expected: plain, or on random layouts of a mesh."""

    def main():
        rng, place = samples.generator(repr(call), seed), ad.to_tensor
        if mesh_name:
            mesh = ad.ProcessMesh(layouts.MESHES[mesh_name])

            def place(a):
                return layouts.place(
                    rng, a, mesh, layouts.random_placements(rng, mesh.ndim, a.ndim)
                )

        found = _results(ad.nn.functional, ad.grad, ad.to_tensor, place, call)
        for number, (x, value) in enumerate(zip(found, expected, strict=True)):
            label = f"result {number} of {call}"
            assert (x.shape, x.dtype) == (value.shape, value.dtype), label
            if x._spec.holds(ad.get_rank()):
                np.testing.assert_allclose(x.numpy(), value, 1e-8, 1e-8, err_msg=label)

    ad.testing.simulate(main, layouts.world_size(layouts.MESHES[mesh_name]) if mesh_name else 1)
