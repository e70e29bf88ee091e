"""NVIDIA GPUs: CuPy, cuBLAS, cuDNN and the kernels in `kernels/cuda/*.cu`, all on one stream."""

from functools import partial

from autodist.backend.base import Call, Kernel
from autodist.backend.cuda import channel_norms, kernels, pools, products
from autodist.backend.cuda.cudnn.attention import Attention
from autodist.backend.cuda.cudnn.convolution import convolution
from autodist.backend.cuda.cudnn.library import Cudnn
from autodist.backend.cuda.device import load_cupy
from autodist.backend.cuda.gpu import Gpu
from autodist.backend.cuda.namespace import Namespace
from autodist.layout.dtypes import DType, is_float

_KERNELS = kernels.KERNELS | products.KERNELS
_MAKERS = channel_norms.MAKERS | kernels.MAKERS | pools.MAKERS | products.MAKERS


class CudaBackend(Gpu):
    def __init__(self) -> None:
        cupy = load_cupy()
        self.xp = Namespace(self, cupy)
        super().__init__(cupy)
        self.cudnn = Cudnn(self)
        attention = Attention(self.cudnn)
        self._blocks = {"attend": attention.attend, "attend_grad": attention.attend_grad}

    def on_library(self, name: str, call: Call, own: Kernel, reference: Kernel) -> Kernel:
        return convolution(self.cudnn, name, call, own, reference)

    def direct(self, name: str, call: Call) -> Kernel | None:
        made = _MAKERS[name](self, call) if name in _MAKERS else None
        return made or self.pointwise.kernel(name, call)

    def fused(self, name: str, dtype: DType) -> Kernel | None:
        if not is_float(dtype):
            return None
        if name in _KERNELS:
            return partial(_KERNELS[name], self)
        return self._blocks.get(name)
