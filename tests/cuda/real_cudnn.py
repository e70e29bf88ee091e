"""Has the real cuDNN build each plan that the back end asks for, for one GPU that is not there.

cuDNN is given the GPU's properties, and a driver that loads no code. It then chooses an engine and
compiles it, as it would on that GPU. The stand-in does the running, so trials pass and values flow.

python -m tests.cuda.real_cudnn 90    # or 80; `.ci/cuda` runs both
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import warnings
from enum import Enum
from functools import partial
from types import SimpleNamespace

import autodist as ad
from autodist.backend.cuda.cudnn import attention, library
from autodist.nn import functional as F
from tests.cuda import cudnn_cases, cudnn_stand_in, stand_in

ANY_GPU = {
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "warpSize": 32,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536,
    "maxSharedMemoryPerBlock": 49152,
    "reservedSharedMemoryPerBlock": 1024,
    "totalGlobalMem": 80 * 2**30,
}
FIELDS = """deviceName multiProcessorCount maxSharedMemoryPerBlockOptin l2CacheSize smClockRateKHz
    memClockRateKHz"""
GPUS = {
    80: ("NVIDIA A100-SXM4-80GB", 108, 166912, 40 * 2**20, 1410000, 1593000),
    90: ("NVIDIA H100 80GB HBM3", 132, 232448, 50 * 2**20, 1980000, 2619000),
}
GIVE_A_HANDLE = """LibraryLoadData LibraryGetKernel ModuleLoadData ModuleLoadDataEx
    ModuleGetFunction"""
SUCCEED = """CtxGetCurrent CtxGetDevice CtxGetLimit CtxPopCurrent CtxPushCurrent DeviceGet
    DeviceGetAttribute DeviceGetCount DevicePrimaryCtxRelease DevicePrimaryCtxReset
    DevicePrimaryCtxRetain DriverGetVersion FuncGetAttribute FuncSetAttribute GetErrorName
    GetErrorString Init KernelGetAttribute KernelSetAttribute LaunchCooperativeKernel LaunchKernel
    LaunchKernelEx LibraryLoadFromFile LibraryUnload LinkAddData LinkAddData_v2 LinkAddFile_v2
    LinkComplete LinkCreate LinkCreate_v2 LinkDestroy MemcpyDtoH_v2 ModuleGetGlobal_v2
    ModuleLoadFatBinary ModuleUnload OccupancyMaxActiveBlocksPerMultiprocessor
    OccupancyMaxPotentialClusterSize StreamGetCtx StreamSynchronize TensorMapEncodeTiled"""

built = []


def load_idle_driver():
    lines = [f"int cu{name}() {{ return 0; }}" for name in SUCCEED.split()]
    lines += [
        f"int cu{name}(long* out) {{ *out = 64; return 0; }}" for name in GIVE_A_HANDLE.split()
    ]
    lines += ["int cuGetExportTable() { return 801; }"]  # not supported: the runtime gives up
    with tempfile.TemporaryDirectory() as folder:
        command = f"gcc -xc - -shared -fPIC -Wl,-soname,libcuda.so.1 -o {folder}/driver"
        subprocess.run(command.split(), input="\n".join(lines), text=True, check=True)
        ctypes.CDLL(f"{folder}/driver")


class Both:
    """A graph or tensor of the real cuDNN and of the stand-in. Each call goes to the two."""

    def __init__(self, real, fake):
        self.real, self.fake = real, fake

    def __getattr__(self, name):
        def call(*args, **kwargs):
            results = [
                getattr(getattr(self, side), name)(*part(args, side), **part(kwargs, side))
                for side in ("real", "fake")
            ]
            if isinstance(results[1], list):
                return list(map(Both, *results))
            return Both(*results) if isinstance(results[1], cudnn_stand_in.Tensor) else results[0]

        return call


class Graph(Both):
    def build_plans(self):
        self.real.build_plans()
        self.fake.build_plans()
        built.append(self)

    def execute(self, addresses, workspace, handle):
        """The front end checks the operands, up to its one call that launches."""
        lowered, calls = self.real._lowered_graph, []
        self.real._variant_pack_uids()
        self.real._lowered_graph = SimpleNamespace(
            _execute_with_raw_ptrs=lambda *x: calls.append(x)
        )
        self.real.execute(addresses, workspace, handle=cudnn.Handle(64))
        self.real._lowered_graph = lowered
        assert [call[1:4] for call in calls] == [(len(addresses), workspace, 64)], calls
        self.fake.execute(addresses, workspace, handle)


def part(value, side):
    if isinstance(value, list | tuple):
        return [part(each, side) for each in value]
    if isinstance(value, dict):
        return {key: part(each, side) for key, each in value.items()}
    if isinstance(value, Enum) and side == "real":
        return getattr(getattr(cudnn, type(value).__name__), value.name)
    return getattr(value, side) if isinstance(value, Both) else value


def build_for(version):
    facts = ANY_GPU | dict(zip(FIELDS.split(), GPUS[version]), deviceVer=version * 10)
    gpu = {"device_property": cudnn.create_device_properties(json.dumps(facts))}

    def pygraph(handle, **types):
        idle = cudnn.Handle(None, stream=0)  # the front end sees a handle, and cuDNN none
        real = cudnn.pygraph(**part(types, "real"), **gpu, sm_version=version, handle=idle)
        return Graph(real, cudnn_stand_in.Graph(**types, handle=handle))

    # A refusal by either is then an error, where the back end would take its own kernel.
    vars(cudnn_stand_in.cudnn).update(pygraph=pygraph, cudnnGraphNotSupportedError=())
    sys.modules.update(stand_in.modules(), cudnn=cudnn)
    library.load_cudnn = lambda: cudnn_stand_in.cudnn
    os.environ["AUTODIST_DEVICE"] = "cuda"


def small_cases():
    for dtype in ("bfloat16", "float16", "float32"):
        for case in cudnn_cases.CONVOLUTIONS:
            cudnn_cases.convolve(case, dtype)
    for case in cudnn_cases.ATTENTIONS:
        cudnn_cases.attend(case, "bfloat16")
    for case in ("causal", "padded"):
        cudnn_cases.attend(case, "float16")
    for case in ("grouped", "window"):
        ad.testing.simulate(partial(on_a_ring, case), 2)


def on_a_ring(case):
    """Its blocks are shorter than would pay for a plan."""
    attention._ROUND_LENGTH = 1
    cudnn_cases.attend(case, "bfloat16", ad.init_mesh(cp=-1))


def causal_attention(*inputs):
    qkv = [x.swapaxes(1, 2) for x in inputs]
    return F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)


def full_sizes():
    """GPT-2's attention, Llama 3's in tiles, and layers of ResNet-50, with no arithmetic."""

    def both_ways(function, *shapes, **options):
        leaves = [ad.empty(shape, dtype="bfloat16").requires_grad_() for shape in shapes]
        out = function(*leaves, **options)
        out.backward(out.detach())

    stand_in.device.hollow = True
    for batch, length, heads, groups, width in [(16, 1024, 12, 12, 64), (1, 8192, 32, 8, 128)]:
        shapes = [(batch, length, count, width) for count in (heads, groups, groups)]
        both_ways(causal_attention, *shapes)
    layers = [(3, 64, 224, 7, 2), (64, 64, 56, 3, 1), (256, 512, 56, 1, 2), (512, 512, 14, 3, 2)]
    for ins, outs, side, size, stride in layers:
        shapes = (32, ins, side, side), (outs, ins, size, size)
        both_ways(F.conv2d, *shapes, stride=stride, padding=size // 2)


if __name__ == "__main__":
    from cuda import pathfinder  # noqa: F401  # as CuPy imports it

    load_idle_driver()
    cudnn, version = library.load_cudnn(), int(sys.argv[1])
    build_for(version)
    cudnn.set_stream(handle := cudnn.Handle(None, stream=0), 64)  # as the stand-in's is called
    assert cudnn.get_stream(handle) == 64
    warnings.simplefilter("error")
    small_cases()
    full_sizes()
    methods = sorted({graph.fake.method for graph in built})
    assert methods == sorted(cudnn_stand_in.KERNELS), methods
    attentions = sum(graph.fake.method.startswith("sdpa") for graph in built)
    print(
        f"cuDNN {cudnn.backend_version_string()} (front end {cudnn.__version__}) builds "
        f"{len(built)} repeatable plans for sm_{version}, {attentions} of them for attention"
    )
