"""The checks that need the real CuPy and NVRTC, though no GPU. `.ci/cuda` runs them.

python -m tests.cuda.real_cupy            # checks
python -m tests.cuda.real_cupy --record   # rewrites cupy_api.json, which the stand-in obeys
"""

import ast
import inspect
import json
import re
import sys
from functools import reduce
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("cupy_api.json")
EXTRAS = """RawModule RawModule.get_function RawKernel.__call__ cuda.Device.use
    cuda.get_current_stream cuda.Stream.synchronize cuda.alloc_pinned_memory
    cuda.runtime.getDeviceCount cuda.runtime.getDeviceProperties cuda.runtime.CUDARuntimeError
    cuda.runtime.driverGetVersion cuda.runtime.runtimeGetVersion cuda.memory.OutOfMemoryError
    cuda.set_allocator get_default_memory_pool cuda.MemoryPool.free_all_blocks
    cuda.Event cuda.Event.record cuda.Event.synchronize"""
CUBLAS = ("create", "setMathMode", "setStream", "gemmEx", "gemmStridedBatchedEx")


def parameters(text):
    """Cython's "f(self, int n=0, *, tuple xs)" as "n=_, *, xs"."""
    inside = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", text.replace("\\*", "*"))
    if inside is None:
        return None
    flat = re.sub(r"\([^()]*\)|\[[^\[\]]*\]|'[^']*'", "_", inside[1])
    words = []
    for each in filter(None, map(str.strip, flat.split(","))):
        name, default, _ = each.partition("=")
        words.append(name.split(":")[0].split()[-1] + "=_" * bool(default))
    return ", ".join(word for word in words if word != "self")


def signature(function):
    """The parameter list, without annotations and defaults; "?" if CuPy does not say."""
    try:
        found = inspect.signature(function).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in found if p.name != "self"]
        plain = [p if p.default is p.empty else p.replace(default=0) for p in plain]
        return str(inspect.Signature(plain))[1:-1].replace("=0", "=_")
    except (TypeError, ValueError):
        text = parameters((function.__doc__ or "").split("\n")[0])
    try:
        ast.parse(f"lambda {text}: 0")
    except SyntaxError:
        return "?"
    return text


def describe(cupy, value):
    if isinstance(value, cupy.ufunc):
        return f"ufunc {' '.join(value.types)}"
    if getattr(np, getattr(value, "__name__", ""), None) is value or not callable(value):
        return "value"
    return f"({signature(value)})"


def survey():
    """CuPy's names that NumPy shares, and the others that the back end uses."""
    import cupy
    import cupy_backends.cuda.libs

    api = {}
    for prefix, ours, theirs in [
        ("", cupy, np),
        ("linalg.", cupy.linalg, np.linalg),
        ("fft.", cupy.fft, np.fft),
    ]:
        for name in set(theirs.__all__) & set(dir(ours)):
            api[prefix + name] = describe(cupy, getattr(ours, name))
    for name in dir(cupy.ndarray):
        if not name.startswith("_") or name in ("__dlpack__", "__dlpack_device__"):
            api[f"ndarray.{name}"] = describe(cupy, getattr(cupy.ndarray, name))
    for name in EXTRAS.split():
        api[name] = describe(cupy, reduce(getattr, name.split("."), cupy))
    # Importing the binding needs cuBLAS itself, 500 MB, so its docstrings are read from the file.
    binding = next(Path(cupy_backends.cuda.libs.__file__).parent.glob("cublas*.so")).read_bytes()
    for name in CUBLAS:
        found = re.search(rb"\0(%s\([ -~]*)" % name.encode(), binding)
        api[f"cuda.cublas.{name}"] = f"({parameters(found[1].decode())})"
    return dict(sorted(api.items()))


def check_api():
    recorded, real = json.loads(RECORD.read_text()), survey()
    wrong = {name: (said, real.get(name)) for name, said in recorded.items()}
    wrong = {name: pair for name, pair in wrong.items() if pair[0] != pair[1]}
    assert not wrong, f"cupy_api.json differs from CuPy, as (recorded, real): {wrong}"
    print(f"{len(recorded)} recorded names and signatures are CuPy's")


def check_constants():
    from cupy.cuda import runtime

    from autodist.backend.cuda.blas import DATA_TYPES

    names = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    for dtype, code in DATA_TYPES.items():
        assert code == getattr(runtime, f"CUDA_R_{names[dtype.name]}"), dtype


def check_kernels_compile():
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda import nvrtc

    from autodist.backend.cuda import launch as cuda_launch
    from autodist.layout.dtypes import bfloat16, float16, float32, float64

    declared = cuda_launch.declarations()
    # What RawModule passes, include paths and all.
    options = [*assemble_cupy_compiler_options(cuda_launch.OPTIONS), "-ftz=true", "-arch=sm_90"]

    def compile_one(file, dtype):
        program = nvrtc.createProgram(cuda_launch.source(file, dtype), file, [], [])
        try:
            nvrtc.compileProgram(program, options)
        finally:
            log = nvrtc.getProgramLog(program).strip("\0 \n")
            assert not log, f"{file} in {dtype}:\n{log}"
        cubin = nvrtc.getCUBIN(program)
        for name, (home, _) in declared.items():
            assert home != file or f".text.{name}\0".encode() in cubin, (name, dtype)

    files = sorted({file for file, _ in declared.values()})
    for file in files:  # one at a time: NVRTC's first load of its built-ins is not thread-safe
        for dtype in (float64, float32, float16, bfloat16):
            compile_one(file, dtype)
    print(f"{len(declared)} kernels compile to sm_90 in 4 dtypes with NVRTC {nvrtc.getVersion()}")


def check_refusal_without_a_driver():
    import autodist as ad

    if ad.current_accelerator() is None:
        try:
            ad.ones(1, device="cuda")
        except RuntimeError as error:
            assert "Install NVIDIA's driver" in str(error), error
        else:
            raise AssertionError("a tensor was made on a GPU that is not there")
        print('without a driver, "cuda" is refused with advice')


if __name__ == "__main__":
    if sys.argv[1:] == ["--record"]:
        RECORD.write_text(json.dumps(survey(), indent=0) + "\n")
    check_api()
    check_constants()
    check_kernels_compile()
    check_refusal_without_a_driver()
