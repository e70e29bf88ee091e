"""CuPy keeps to its own CUDA beside the wheels of another, loaded first as PyTorch loads them.

.venv-cuda13/bin/python -m tests.cuda.other_cuda .venv-cuda12    # `.ci/cuda` runs it both ways
"""

import ctypes
import site
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from tests.cuda import cupys_kernels

SOURCE = """#include <cuda_bf16.h>
#include <cuda_runtime_api.h>
static_assert(__CUDACC_VER_MAJOR__ == {0} && CUDART_VERSION / 1000 == {0}, "another CUDA");
"""


def install(prefix):
    """Has Python, and with it CuPy, find another environment's packages after its own."""
    (packages,) = map(Path, site.getsitepackages([prefix]))
    site.PREFIXES.append(prefix)
    sys.path.append(str(packages))
    return packages


def empty_cublas_12(prefix):
    """Only its name matters here, and the real one is 900 MB."""
    file = install(prefix) / "nvidia/cublas/lib/libcublas.so.12"
    file.parent.mkdir(parents=True)
    command = f"gcc -xc /dev/null -shared -Wl,-soname,{file.name} -o {file}"
    subprocess.run(command.split(), check=True)
    return file


def main(other, folder):
    cublas_12, files = empty_cublas_12(folder), list(install(other).glob("nvidia/*/lib/*"))
    foreign = 12 if any(file.name == "libnvrtc.so.12" for file in files) else 13
    wanted = {f"lib{name}.so.{foreign}" for name in ("cudart", "nvrtc", "cublas")}
    loaded = [file for file in (*files, cublas_12) if file.name in wanted]
    assert len(loaded) == 3, loaded
    for file in loaded:
        ctypes.CDLL(file, ctypes.RTLD_GLOBAL)

    from autodist.backend.cuda.device import load_cupy

    warnings.filterwarnings("ignore", module="cupy._environment")  # it sees the other's CuPy too
    with suppress(RuntimeError):  # there may be no GPU
        load_cupy()
    import cupy
    from cuda import pathfinder
    from cupy._core.core import assemble_cupy_compiler_options

    own = cupy.cuda.driver.get_build_version() // 1000
    assert own != foreign
    for name in ("cublas", "cudart"):
        path = pathfinder.load_nvidia_dynamic_lib(name).abs_path
        assert path.endswith(f".so.{own}"), path
    assert own == 12 or cupy.cuda.cublas.create
    errors = cupys_kernels.errors_of(SOURCE.format(own), assemble_cupy_compiler_options(()))
    assert errors is None, errors
    print(f"CuPy for CUDA {own} keeps its own cuBLAS, NVRTC and headers beside CUDA {foreign}'s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(str(Path(sys.argv[1]).resolve()), folder)
