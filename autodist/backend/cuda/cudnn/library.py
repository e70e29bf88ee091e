"""cuDNN's graph API: building repeatable plans, running them, and the trial before a first use."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from autodist.backend.base import Array
from autodist.backend.cuda import vetoes
from autodist.backend.cuda.device import load_cudnn
from autodist.backend.cuda.gpu import Gpu
from autodist.layout.dtypes import DType, bfloat16, float16, float32
from autodist.layout.split import Shape

ALIGNMENT = 16
"""cuDNN assumes that addresses and strides are multiples of this many bytes, and checks neither."""
_EVERYTHING = "anything"
_SLOWER = (
    f"autodist's own kernels, which are slower. {vetoes.SETTING}=0 chooses those with no warning."
)
_DATA_TYPES = {float32: "FLOAT", float16: "HALF", bfloat16: "BFLOAT16"}
_UNLIKE_THE_REFERENCE = (
    "NONDETERMINISTIC",
    "REDUCED_PRECISION_REDUCTION",
    "DOWN_CONVERT_INPUTS",
    "FFT",
    "WINOGRAD",
)
_TOLERANCES = {float32: 1e-4, float16: 4e-3, bfloat16: 3e-2}
"""For a trial, as a share of the largest value."""
_TF32_TOLERANCE = 4e-3


Layout: TypeAlias = tuple[DType, Shape, Shape]
"""An array's dtype, shape and strides."""
Node: TypeAlias = Callable[..., Sequence[Any]]
"""Takes a graph, its input tensors and options, adds one operation and returns its outputs."""
Trial: TypeAlias = Callable[[], tuple[Callable[[], Sequence[np.ndarray]], Sequence[np.ndarray]]]
"""Makes a small case: what runs it on cuDNN, and the reference's results."""


class Plan(NamedTuple):
    graph: Any
    workspace_bytes: int


class UnsupportedError(Exception):
    """cuDNN has no repeatable engine for this call on this GPU."""


class BuildError(Exception):
    """Building a plan failed in another way, and so perhaps on this rank alone."""


class Cudnn:
    """Has a handle of its own, on CuPy's current stream. It loads nothing before its first use."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._trials = vetoes.Trials("cuDNN", f"All ranks keep {_SLOWER}")
        self._warned: set[str] = set()
        self._plan = lru_cache(maxsize=2048)(self._build)

    @cached_property
    def _frontend(self) -> Any:
        return load_cudnn()

    @cached_property
    def _handle(self) -> Any:
        return self._frontend.create_handle()

    @cached_property
    def _offers(self) -> dict[str, int]:
        offers = vetoes.job.offers or {vetoes.offer(): 0}
        if wrong := offers.keys() - {"1", vetoes.SWITCHED_OFF, vetoes.MISSING}:
            raise ValueError(f"{vetoes.SETTING} is {min(wrong)!r}; use 0 or 1.")
        return offers

    def describe(self) -> str:
        """The versions, or why cuDNN will not be used."""
        if vetoes.SWITCHED_OFF in self._offers:
            return f"off, as {vetoes.SETTING}=0 asks"
        if failure := vetoes.failure_of(self._start):
            return f"none: {failure}"
        return f"{self._frontend.backend_version_string()}, front end {self._frontend.__version__}"

    def attempt(self, kind: str, trial: Trial, call: Callable[[], Any]) -> Any:
        """What `call` gives, or None if cuDNN must not take its kind or has no plan for it.

        The first time, `trial` decides.
        """
        allow = self._trials.allow
        if vetoes.SWITCHED_OFF in self._offers or not allow(_EVERYTHING, self._start):
            return None
        if not allow(kind, lambda: self._compare(trial)):
            return None
        try:
            return call()
        except BuildError as error:
            self._trials.veto(kind, str(error))
        except UnsupportedError as error:  # the shapes decide that, so replicas agree
            if kind not in self._warned:
                self._warned.add(kind)
                message = f"cuDNN has no plan for {kind} of {error}. Such calls keep {_SLOWER}"
                warnings.warn(f"autodist: {message}", RuntimeWarning, stacklevel=1)
        return None

    def run(
        self,
        node: Node,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        options: tuple[Any, ...],
    ) -> None:
        """Fills `outputs`, or raises before it has touched them."""
        arrays = *inputs, *outputs
        layouts = tuple((x.dtype, x.shape, x.strides) for x in arrays)
        plan = self._plan(node, layouts, len(inputs), options)
        if isinstance(plan, str):
            raise UnsupportedError(f"shapes {inputs[0].shape} and {inputs[1].shape}: {plan}")
        workspace = self.gpu.empty((max(plan.workspace_bytes, 1),), np.dtype(np.uint8))
        addresses = {uid: x.data.ptr for uid, x in enumerate(arrays, 1)}
        self._frontend.set_stream(self._handle, self.gpu.xp.cuda.get_current_stream().ptr)
        plan.graph.execute(addresses, workspace.data.ptr, handle=self._handle)

    def _start(self) -> None:
        if vetoes.MISSING in self._offers:
            where = f" on rank {self._offers[vetoes.MISSING]}" if vetoes.job.offers else ""
            raise ImportError(
                f"nvidia-cudnn-frontend is not installed{where}; autodist's extras cuda13 and "
                "cuda12 bring it"
            )
        self._handle  # noqa: B018

    def _build(
        self, node: Node, layouts: tuple[Layout, ...], inputs: int, options: tuple[Any, ...]
    ) -> Plan | str:
        """A plan, or why there is none. cuDNN's heuristics choose: timing would vary by run."""
        cudnn, dtype = self._frontend, layouts[0][0]
        types = {ours: getattr(cudnn.data_type, name) for ours, name in _DATA_TYPES.items()}
        graph = cudnn.pygraph(
            io_data_type=types[dtype],
            intermediate_data_type=types[float32],
            compute_data_type=types[float32],
            handle=self._handle,
        )
        tensors = [
            graph.tensor(dim=list(each[1]), stride=_steps(*each), data_type=types[each[0]], uid=uid)
            for uid, each in enumerate(layouts[:inputs], 1)
        ]
        results = zip(node(graph, tensors, *options), layouts[inputs:], strict=True)
        for uid, (tensor, each) in enumerate(results, inputs + 1):
            tensor.set_output(True).set_data_type(types[each[0]]).set_uid(uid)
            tensor.set_dim(list(each[1])).set_stride(_steps(*each))
        barred = list(_UNLIKE_THE_REFERENCE)
        if dtype == float32 and not self.gpu.blas.tf32:
            barred.append("TENSOR_CORE")
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, x) for x in barred])
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError as error:
            return vetoes.one_line(error)
        except (RuntimeError, ValueError) as error:
            raise BuildError(vetoes.one_line(error)) from error
        return Plan(graph, graph.get_workspace_size())

    def _compare(self, trial: Trial) -> None:
        run, wanted = trial()
        first, second = run(), run()
        dtype = first[0].dtype
        tolerance = _TOLERANCES[dtype]
        if dtype == float32 and self.gpu.blas.tf32:
            tolerance = _TF32_TOLERANCE
        for found, again, right in zip(first, second, wanted, strict=True):
            largest = np.abs(right[np.isfinite(right)]).max()
            if not np.allclose(found.astype(right.dtype), right, 0, tolerance * largest):
                raise ArithmeticError("its result for a small case is not the reference's")
            if found.tobytes() != again.tobytes():
                raise ArithmeticError("two runs of a small case gave different bits")


def _steps(dtype: DType, shape: Shape, strides: Shape) -> list[int]:
    """Strides in elements. cuDNN also reads that of a dim of length 1, which may be anything."""
    steps: list[int] = []
    extent = 1
    for length, stride in zip(shape[::-1], strides[::-1]):
        steps.insert(0, stride // dtype.itemsize if length > 1 else extent)
        extent = max(extent, steps[0] * length)
    return steps
