"""The one sampler that cannot mean the same here."""

from typing import Any

from autodist.torch.utils.data.sampler import Sampler


class DistributedSampler(Sampler[int]):
    """Not supported: a batch is global, and the loader gives each rank its part."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "DistributedSampler is not supported, since every rank takes part in every batch; "
            "write DataLoader(dataset, global_batch_size, shuffle=True, mesh=mesh)."
        )
