"""Tables of rows that are looked up by id."""

from typing import Self

from autodist import ops
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn import functional, init
from autodist.nn.module import Module
from autodist.nn.parameter import Parameter
from autodist.ops.array.views import overwrite
from autodist.ops.hints import DTypeLike, TensorLike
from autodist.spellings.options import device_name


class _Table(Module):
    # Released pickles lack these.
    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

    def __init__(
        self,
        shape: tuple[int, int],
        padding_idx: int | None,
        given: TensorLike | None,
        device: str | None,
        dtype: DTypeLike | None,
    ) -> None:
        name, count = type(self).__name__, shape[0]
        if padding_idx is not None and not -count <= padding_idx < count:
            raise IndexError(f"{name}: padding_idx is {padding_idx}; give one of the {count} rows.")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % count
        if given is None:
            self.weight = Parameter(ops.randn(shape, dtype, device=device_name(device)))
            self._zero_padding()
            return
        self.weight = Parameter(given)
        if self.weight.shape != shape:
            raise ValueError(f"{name}: the weight has shape {self.weight.shape}; give {shape}.")

    @property
    def _mixes_rows(self) -> bool:
        return self.scale_grad_by_freq

    def reset_parameters(self) -> None:
        """Draws the rows again."""
        init.normal_(self.weight)
        self._zero_padding()

    @no_grad()
    def _zero_padding(self) -> None:
        if self.padding_idx is not None:
            weight = self.weight
            rows = ops.expand_dims(ops.arange(len(weight), device=weight.device), 1)
            overwrite(weight, ops.where(rows == self.padding_idx, 0, weight))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


def _matrix(name: str, embeddings: TensorLike) -> Tensor:
    if (weight := as_tensor(embeddings)).ndim != 2:
        raise ValueError(f"{name}.from_pretrained: got shape {weight.shape}; give a matrix.")
    return weight


class Embedding(_Table):
    """A table of `num_embeddings` rows. Row `padding_idx` starts as zeros and gets no gradient.

    See `functional.embedding` for the other options.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: TensorLike | None = None,
        _freeze: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__((num_embeddings, embedding_dim), padding_idx, _weight, device, dtype)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.weight.requires_grad = not _freeze

    @classmethod
    def from_pretrained(
        cls,
        embeddings: TensorLike,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A table with these rows, which is trained only if not `freeze`."""
        weight = _matrix(cls.__name__, embeddings)
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return cls(len(weight), weight.shape[1], *options, _weight=weight, _freeze=freeze)

    def forward(self, input: TensorLike) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        return functional.embedding(input, self.weight, *options)


class EmbeddingBag(_Table):
    """A table whose rows are pooled in bags. See `functional.embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: TensorLike | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__((num_embeddings, embedding_dim), padding_idx, _weight, device, dtype)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: TensorLike,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A table with these rows, which is trained only if not `freeze`."""
        weight = _matrix(cls.__name__, embeddings)
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        bags = cls(len(weight), weight.shape[1], *options, weight, include_last_offset, padding_idx)
        return bags.requires_grad_(not freeze)

    def forward(
        self,
        input: TensorLike,
        offsets: TensorLike | None = None,
        per_sample_weights: TensorLike | None = None,
    ) -> Tensor:
        return functional.embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
