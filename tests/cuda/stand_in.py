"""A strict stand-in for CuPy: NumPy computes, and the emulator runs the real kernels.

It has only the names and signatures in cupy_api.json, takes no host operands, never turns into a
host array by itself, counts the waits for the device, and hides its memory from MPI until the
queue has run past its last use. `python -m tests.cuda.stand_in script.py` runs a program on it.
"""

import ctypes
import inspect
import json
import math
import mmap
import operator
import re
import runpy
import sys
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.cuda import emulator

API = json.loads(Path(__file__).with_name("cupy_api.json").read_text())
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
UPLOADS = {"array", "asarray", "asanyarray"}
ON_HOST = {"result_type", "can_cast", "shape", "ndim", "size", "iscomplexobj", "isscalar"}
WAITING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "extract"}
WAITING |= {"sort", "argsort", "lexsort"}
ARRAY_PARAMETERS = {"a", "x", "m", "v", "ar", "arr", "ary", "array", "condition", "val", "dst"}
COPIES = {"copy", "reshape", "ravel", "flatten", "ascontiguousarray", "astype", "asarray", "array"}
VIEWS = {"ndarray.reshape", "ndarray.transpose", "ndarray.swapaxes", "broadcast_to"}
REDUCTIONS = {"sum", "prod", "max", "min", "amax", "amin", "any", "all", "argmax", "argmin"}
ATOMIC = {"int32", "int64", "uint32", "uint64", "float32", "float64"}

device = SimpleNamespace(count=1, current=0, waits=0, largest=None, products=[])
"""The state of the make-believe GPU. `largest` limits the size of an allocation."""
vars(device).update(clock=0, reached=0, downloads=(), queries=1)
# `clock` counts what is queued, and `reached` what the host knows to be done. An event is done once
# it has been asked `queries` times.
vars(device).update(hollow=False, hurried=False, on_launch=None, allocations=0)
# If `hollow`, kernels and libraries compute nothing. If also `hurried`, the usual calls check and
# count nothing, so that the host can be timed. `on_launch` is told of each `Launch`.


class Launch(NamedTuple):
    """One call that gives the device work: `count` kernels, copies or fills, which read and write
    `nbytes`. `by` is "kernel" for ours, or a library's name."""

    by: str
    name: str
    nbytes: int
    flops: int = 0
    count: int = 1
    only_layout: bool = False
    arguments: tuple = ()


def launched(*facts, **more):
    device.clock += 1
    if device.on_launch is not None:
        device.on_launch(Launch(*facts, **more))


def metered(function):
    """Marks a call that launches, which is passed over while the host is timed."""
    return lambda *args, **kwargs: 0 if device.hurried else function(*args, **kwargs)


def footprint(array):
    """The bytes of an array, less those that broadcasting repeats."""
    return array.itemsize * math.prod(n for n, step in zip(array.shape, array.strides) if step)


class Violation(AssertionError):
    """The real CuPy would raise here, or go wrong silently."""


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


def reach(moment):
    device.reached = max(device.reached, moment)
    for at, out, values in device.downloads:
        if at <= moment:
            out[...] = values
    device.downloads = tuple(each for each in device.downloads if each[0] > moment)


def wait():
    reach(device.clock)
    device.waits += 1


def written(arrays):
    """Notes when the queue last writes to each span of memory."""
    for x in arrays:
        if isinstance(x, ndarray) and x.size and not device.hurried:
            (x if x.base is None else x.base).writes[byte_bounds(x._values)] = device.clock


def is_in_use(x):
    low, high = byte_bounds(x._values)
    writes = (x if x.base is None else x.base).writes
    return any(at > device.reached and a < high and low < b for (a, b), at in writes.items())


class Event:
    def __init__(self, **options):
        bound("cuda.Event", (), options)

    def record(self, stream):
        self.moment, self.asked = device.clock, 0

    @property
    def done(self):
        self.asked += 1
        if self.asked > device.queries:
            reach(self.moment)
        return self.moment <= device.reached

    def synchronize(self):
        device.waits += self.moment > device.reached
        reach(self.moment)


@cache
def signature(name):
    if name not in API:
        raise Violation(f"CuPy has no {name}")
    text = "x, /, *inputs, out=_, casting=_, dtype=_" if API[name][0] == "u" else API[name][1:-1]
    return inspect.signature(eval(f"lambda {text}: 0".replace("?", "*args, **kwargs"), {"_": 0}))


def bound(name, args, kwargs):
    try:
        return signature(name).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise Violation(f"cupy.{name}{API[name]}: {error}") from None


def real(name):
    """Has a function take only the arguments that CuPy's `name` takes."""

    def decorate(function):
        own = int("self" in inspect.signature(function).parameters)
        return lambda *args, **kwargs: (
            bound(name, args[own:], kwargs),
            function(*args, **kwargs),
        )[1]

    return decorate


def unwrap(value, operands, host_allowed=False):
    if isinstance(value, ndarray):
        operands.append(value)
        return value._values
    if isinstance(value, np.ndarray) and not host_allowed:
        raise Violation("a NumPy array is an operand of a CuPy call")
    if type(value) in (tuple, list):
        return type(value)(unwrap(each, operands, host_allowed) for each in value)
    return value


def root(values):
    while isinstance(values.base, np.ndarray):
        values = values.base
    return values


def wrap(value, operands=()):
    """A result as CuPy gives it: never a scalar, and with the owner of its memory as its base."""
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(wrap(each, operands) for each in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    values = np.asarray(value)
    for operand in operands:
        if operand._values is values:
            return operand
    for operand in operands:
        if root(operand._values) is root(values):
            return ndarray(values, operand if operand.base is None else operand.base)
    if device.largest is not None and values.nbytes > device.largest:
        raise OutOfMemoryError(f"Out of memory allocating {values.nbytes:,} bytes")
    device.clock += 1  # also for `empty`: the pool reuses what queued kernels may still touch
    device.allocations += 1
    return ndarray(values)


def call(function, args, kwargs, writes=False, host_allowed=False):
    operands = []
    args = unwrap(args, operands, host_allowed)
    kwargs = {key: unwrap(value, operands, host_allowed) for key, value in kwargs.items()}
    try:
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
    except IndexError as error:
        if len(operands) > 1 and "out of bounds" in str(error):
            raise Violation(f"CuPy would wrap this index around: {error}") from None
        raise
    before = device.allocations
    result = wrap(result, operands)
    if writes or "out" in kwargs or device.allocations > before:
        note_call(function.__name__, operands, result if device.allocations > before else ())
        written([result if isinstance(result, ndarray) else operands[0] if operands else None])
    return result


def note_call(name, operands, results):
    """CuPy joins arrays with a copy for each, and a reduction may take two passes."""
    results = list(results) if isinstance(results, tuple | list) else [results]
    arrays = [x for x in (*operands, *results) if isinstance(x, ndarray)]
    if name not in ("empty", "empty_like", "unbacked") and any(x.size for x in arrays):
        count = len(operands) if name in ("concatenate", "stack") else 1 + (name in REDUCTIONS)
        same = name in COPIES and len({x.dtype for x in arrays}) == 1
        launched("CuPy", name, sum(map(footprint, arrays)), count=count, only_layout=same)


class Ufunc:
    def __init__(self, name):
        self.name, self.numpy = name, getattr(np, name)
        self.loops = [loop.split("->")[0] for loop in API[name].split()[1:]]

    def __call__(self, *args, **kwargs):
        bound(self.name, args, kwargs)
        inputs = args[: self.numpy.nin]
        if any(isinstance(each, list | tuple | range) for each in inputs):
            raise Violation(f"cupy.{self.name} takes no sequences")
        if not self.has_loop(*[getattr(each, "dtype", None) for each in inputs]):
            raise Violation(f"cupy.{self.name} has only the loops {self.loops}")
        return call(self.numpy, args, kwargs, writes=True)

    @cache  # noqa: B019
    def has_loop(self, *dtypes):
        return any(
            all(d is None or np.can_cast(d, BFLOAT16 if c == "E" else c) for d, c in zip(dtypes, s))
            for s in self.loops
        )

    def at(self, a, indices, b):
        allowed = ATOMIC | {"float16"} if self.name == "add" else ATOMIC
        if self.name not in ("add", "maximum", "minimum") or a.dtype.name not in allowed:
            raise Violation(f"cupy.{self.name}.at does not take {a.dtype}")
        if self.name == "add" and a.dtype.kind == "f":
            raise Violation("cupy.add.at adds floats atomically, so replicas would differ")
        call(self.numpy.at, (a, indices, b), {}, writes=True)


@cache
def reserve():
    return mmap.mmap(-1, 2**36, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE


def unbacked(shape, dtype=float):
    """An array that is as cheap to free as one of CuPy's pool. They overlap, but start apart."""
    if math.prod(np.atleast_1d(shape)) < 2**18:  # the trials of cuDNN read their results
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, reserve(), device.allocations % 2**20 * 512)


def in_a_hurry(name, function, first, *rest):
    """The result of a call that launches nothing, with no check; None for any other."""
    if name == "empty":
        return ndarray(np.ndarray(first, *rest, reserve(), 0))
    if name in VIEWS:
        return ndarray(function(first._values, *rest), first)
    is_kept = name == "asarray" and type(first) is ndarray and rest in ((), (first.dtype,))
    return first if is_kept else None


def forward(name, function, *args, **kwargs):
    """Calls NumPy's `function` as CuPy's `name` may be called."""
    if device.hurried and (result := in_a_hurry(name, function, *args)) is not None:
        return result
    own = int(name.startswith("ndarray."))
    given, short = bound(name, args[own:], kwargs), name.rpartition(".")[2]
    if name in ON_HOST:
        return function(*unwrap(args, [], True), **kwargs)
    first = next(iter(given), None)
    if first in ARRAY_PARAMETERS and not (own or name in UPLOADS or type(given[first]) is ndarray):
        raise Violation(f"cupy.{name} needs a CuPy array as {first}, not {given[first]!r}")
    if given.get("kind") not in (None, "stable") or (short == "astype" and "casting" in given):
        raise Violation(f"cupy.{name} does not take {kwargs}")
    if name in UPLOADS and not isinstance(args[0], ndarray):
        args = wrap(np.array(unwrap(args[0], [], True))), *args[1:]
        launched("CuPy", "upload", args[0].nbytes)
    if name == "empty" and device.hollow:
        function = unbacked
    result = call(function, args, kwargs, writes=short in ("copyto", "fill", "put", "sort"))
    if short in ("empty", "empty_like") and not device.hollow:
        result._values.reshape(-1, order="A").view(np.uint8)[:] = 0xFF * (result.dtype != bool)
    if short in ("full", "full_like") and isinstance(args[1], float) and args[1] == 0:
        result._values[...] = 0  # CuPy clears the memory, also for -0.0
    if short in WAITING:
        wait()
    return result


@cache
def lookup(name):
    if name in ("linalg", "fft"):
        return namespace(f"{name}.")
    if name not in API:
        raise AttributeError(f"module 'cupy' has no attribute {name!r}")
    value = operator.attrgetter(name)(np)
    if API[name] == "value" or isinstance(value, type):
        return value
    if API[name].startswith("ufunc") and isinstance(value, np.ufunc):
        return Ufunc(name)
    return partial(forward, name, value)


def namespace(prefix):
    module = ModuleType(f"cupy.{prefix}".rstrip("."))
    module.__getattr__ = lambda name: lookup(prefix + name)
    return module


class ndarray:
    FACTS = ("shape", "dtype", "size", "ndim", "strides", "itemsize", "nbytes", "flags")
    __slots__ = ("__weakref__", "_values", "base", "_ptr", "writes", *FACTS)
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, values, base=None):
        self._values, self.base = values, base
        self.writes = None if device.hurried else {(0, 2**64): device.clock}
        self._ptr = values.ctypes.data
        self.shape, self.dtype, self.strides = values.shape, values.dtype, values.strides
        self.size, self.ndim, self.flags = values.size, values.ndim, values.flags
        self.itemsize, self.nbytes = values.itemsize, values.nbytes

    def __getattr__(self, name):
        if f"ndarray.{name}" not in API:
            raise AttributeError(f"CuPy's ndarray has no attribute {name!r}")
        if API[f"ndarray.{name}"] != "value":
            return partial(forward, f"ndarray.{name}", getattr(np.ndarray, name), self)
        return wrap(getattr(self._values, name), [self])

    data = property(lambda self: SimpleNamespace(ptr=self._ptr))

    def __array__(self, *args, **kwargs):
        raise Violation("implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __repr__(self):
        return f"stand-in {self._values!r}"

    def _index(self, index):
        entries = index if isinstance(index, tuple) else (index,)
        if any(isinstance(each, ndarray) and each.dtype == bool for each in entries):
            wait()  # for the number of elements chosen
        return entries if any(each is ... for each in entries) else (*entries, ...)

    def __getitem__(self, index):
        return call(operator.getitem, (self, self._index(index)), {})

    def __setitem__(self, index, value):
        call(operator.setitem, (self, self._index(index), value), {}, writes=True)

    @real("ndarray.get")
    def get(self, out=None, blocking=True):
        if blocking:
            wait()
        if out is None:
            return np.array(self._values, order="C")
        if (type(out), out.shape, out.dtype) != (np.ndarray, self.shape, self.dtype):
            raise Violation("get: `out` must be a NumPy array of the same shape and dtype")
        if blocking:
            out[...] = self._values
        else:
            launched("CuPy", "download", self.nbytes)
            device.downloads += ((device.clock, out, self._values.copy()),)
        return out

    @property
    def __cuda_array_interface__(self):
        return self._values.__array_interface__

    def __dlpack_device__(self):
        return 2, device.current

    @real("ndarray.__dlpack__")
    def __dlpack__(self, stream=None, max_version=None, dl_device=None, copy=None):
        if copy:
            raise BufferError("copy=True only supported for copy to CPU.")
        if stream == -1 and is_in_use(self):  # how mpi4py asks: with no ordering
            raise Violation("MPI was given device memory that the queue may still be using")
        return self._values.__dlpack__(max_version=max_version)


def operate(function, reflected=False, in_place=False):
    def method(self, *others):
        if not all(
            isinstance(x, ndarray | np.ndarray | np.generic | int | float | complex) for x in others
        ):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        return lookup(function)(*operands, **{"out": self} if in_place else {})

    return method


def converter(name):
    return lambda self: getattr(self.get(), name)()


OPERATORS = """add:add sub:subtract mul:multiply truediv:true_divide floordiv:floor_divide
    mod:remainder pow:power matmul:matmul and:bitwise_and or:bitwise_or xor:bitwise_xor
    lshift:left_shift rshift:right_shift"""
ONE_WAY = """lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal neg:negative
    pos:positive abs:absolute invert:invert"""
for short, long in (each.split(":") for each in f"{OPERATORS} {ONE_WAY}".split()):
    setattr(ndarray, f"__{short}__", operate(long))
    if f"{short}:{long}" in OPERATORS.split():
        setattr(ndarray, f"__r{short}__", operate(long, reflected=True))
        setattr(ndarray, f"__i{short}__", operate(long, in_place=True))
for short in ("__bool__", "__int__", "__float__", "__complex__", "item", "tolist", "tobytes"):
    setattr(ndarray, short, converter(short))


@real("from_dlpack")
def from_dlpack(array):
    if array.__dlpack_device__()[0] != 2:
        raise Violation("CPU arrays cannot be directly imported to CuPy")
    capsule = array.__dlpack__(stream=1, max_version=(1, 0), copy=None)
    return ndarray(np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule)))


class RawModule:
    @real("RawModule")
    def __init__(self, code, options):
        self.code = code

    @real("RawModule.get_function")
    def get_function(self, name):
        parameters = re.search(rf"^KERNEL {name}\((.*?)\)", self.code, re.M | re.S)[1].split(",")

        @metered
        @real("RawKernel.__call__")
        def launch(grid, block, args):
            if {type(grid), type(block), type(args)} != {tuple}:
                raise Violation("a launch takes three tuples")
            if any(isinstance(each, np.ndarray) and each.size != 1 for each in args):
                raise Violation("a NumPy array is an argument of a kernel")
            nbytes = sum(footprint(x) for x in args if type(x) is ndarray)
            launched("kernel", name, nbytes, arguments=args)
            written(x for x, parameter in zip(args, parameters) if "const" not in parameter)
            if not device.hollow:
                values = [emulator.Pointer(x._values) if type(x) is ndarray else x for x in args]
                emulator.kernels(self.code)[name](*grid, *block, values)

        return launch


def matrices(address, kind, leading, stride, rows, columns, count):
    """Column-major matrices at an address, as cuBLAS reads them."""
    dtype = np.dtype({0: "float32", 1: "float64", 2: "float16", 14: BFLOAT16}[kind])
    if leading < max(1, rows) or stride < 0 or min(rows, columns, count) < 1:
        raise Violation(f"cuBLAS: {rows} by {columns} with leading dim {leading}")
    size = (count - 1) * stride + (columns - 1) * leading + rows
    memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    return np.ndarray((count, rows, columns), dtype, memory, strides=strides)


@metered
def gemm(name, *args):
    given = {"batchCount": 1, "strideA": 0, "strideB": 0, "strideC": 0} | bound(name, args, {})
    if not all(type(each) is int for each in args):
        raise Violation(f"cuBLAS takes integers, not {args}")
    kinds = tuple(given[key] for key in ("computeType", "Atype", "Btype", "Ctype"))
    halves = [(68, half, half, result) for half in (2, 14) for result in (half, 0)]
    if kinds not in [(70, 1, 1, 1), (68, 0, 0, 0), (77, 0, 0, 0), *halves] or given["algo"] != -1:
        raise Violation(f"cuBLAS has no product for {kinds}")

    def read(letter, rows, columns):
        flip = given.get(f"trans{letter.lower()}", 0)
        place = [given[key] for key in (letter, f"{letter}type", f"ld{letter.lower()}")]
        sizes = (given[columns], given[rows]) if flip else (given[rows], given[columns])
        found = matrices(*place, given[f"stride{letter}"], *sizes, given["batchCount"])
        return found.swapaxes(1, 2) if flip else found

    scalar, wide = (ctypes.c_double, "float64") if kinds[0] == 70 else (ctypes.c_float, "float32")
    alpha, beta = (scalar.from_address(given[key]).value for key in ("alpha", "beta"))
    device.products = [*device.products[-9:], given]
    multiply(name, read("A", "m", "k"), read("B", "k", "n"), read("C", "m", "n"), wide, alpha, beta)


def multiply(name, x, y, out, wide, alpha=1, beta=0, bias=0, count=1):
    nbytes = footprint(x) + footprint(y) + footprint(out) * (1 + bool(beta))
    launched("cuBLAS", name.rpartition(".")[2], nbytes, 2 * out.size * x.shape[-1], count)
    if not device.hollow:
        with np.errstate(all="ignore"):
            product = alpha * (x.astype(wide) @ y.astype(wide)) + bias
            out[...] = product + beta * out.astype(wide) if beta else product


def set_stream(handle, ptr):
    device.cublas_stream = ptr


def device_count():
    if not device.count:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return device.count


def pinned(size):
    return bytearray(b"\xff" * (1 << (size - 1).bit_length()))  # the pool rounds sizes up


def use(index):
    assert 0 <= index < device.count
    device.current = index


def checked(prefix, **functions):
    return SimpleNamespace(**{name: real(prefix + name)(f) for name, f in functions.items()})


class Cublas(SimpleNamespace):
    @property
    def __file__(self):
        """The real one is a library through which cuBLAS's other functions are found."""
        from tests.cuda import cublas_stand_in

        return cublas_stand_in.path()


stream = checked("cuda.Stream.", synchronize=wait)
stream.ptr = 0
"""The current stream. Each library must be told it."""
cupy = namespace("")
cupy.__version__ = "14.2.0"
cupy.ndarray, cupy.RawModule, cupy.from_dlpack = ndarray, RawModule, from_dlpack
cupy.cuda = checked(
    "cuda.",
    alloc_pinned_memory=pinned,
)
cupy.cuda.get_current_stream = lambda: stream
cupy.cuda.Event = Event
cupy.cuda.Device = lambda index: checked("cuda.Device.", use=lambda: use(index))
cupy.cuda.cublas = Cublas(
    **vars(
        checked(
            "cuda.cublas.",
            create=lambda: 1,
            setMathMode=lambda handle, mode: None,
            setStream=set_stream,
        )
    )
)
for short in ("gemmEx", "gemmStridedBatchedEx"):
    setattr(cupy.cuda.cublas, short, partial(gemm, f"cuda.cublas.{short}"))
cupy.cuda.runtime = checked(
    "cuda.runtime.",
    getDeviceCount=device_count,
    getDeviceProperties=lambda _: dict(name=b"Stand-in", totalGlobalMem=2**30, major=9, minor=0),  # noqa: C408
    driverGetVersion=lambda: 13000,
    runtimeGetVersion=lambda: 13000,
)
cupy.cuda.runtime.CUDARuntimeError = CUDARuntimeError


def modules():
    """What `sys.modules` must hold for the back end to run on the stand-in."""
    from tests.cuda import cudnn_stand_in, cupyx_stand_in  # they import this module

    return {"cupy": cupy, "cupyx": cupyx_stand_in.cupyx, "cudnn": cudnn_stand_in.cudnn}


if __name__ == "__main__":
    from tests.cuda import stand_in  # the module that a program can import too

    sys.modules.update(stand_in.modules())
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
