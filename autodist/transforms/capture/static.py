"""`to_static`: a cache of programs, one for each signature."""

from collections.abc import Callable
from functools import lru_cache, update_wrapper
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from autodist.core.context import Context, current
from autodist.core.interpreters import primitive
from autodist.core.journal import is_module
from autodist.core.tensor import Tensor, from_host
from autodist.core.trees import Tree, flatten, mapped
from autodist.transforms.capture.graph import Value
from autodist.transforms.capture.program import Program
from autodist.transforms.capture.replay import Replay
from autodist.transforms.capture.symbols import Unrepeatable
from autodist.transforms.capture.tracer import Tracer
from autodist.transforms.capture.tracing import trace
from autodist.transforms.capture.watch import Watch

MAX_PROGRAMS = 32
"""How many programs a function keeps. The one that was used longest ago goes first."""

_is_tensor = Tensor.__instancecheck__
_Entry = tuple[Program | Unrepeatable, Watch, Replay | None]
"""A program, or why there is none, in which case the function is just called."""
_Cache = dict[Any, _Entry]


class StaticFunction:
    """What `to_static` returns. Other attributes are those of the function or module."""

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any]) -> None:
        update_wrapper(self, fn, updated=())
        self._static_caches: WeakKeyDictionary[Context, _Cache] = WeakKeyDictionary()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (call_static if current().modes.interpreters else _called)(self, args, kwargs)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for these arguments. It is traced if need be, and not run."""
        program = _entry(self, current(), args, kwargs, [])[0]
        if isinstance(program, Unrepeatable):
            raise Unrepeatable(*program.args)
        return program

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it keeps each instance's programs in that instance."""
        if instance is None:
            return self
        fn, attributes = self.__wrapped__, vars(instance)
        name = f"_static {getattr(fn, '__qualname__', '')}"
        bound = attributes.get(name)
        if bound is None or bound.__wrapped__ != MethodType(fn, instance):
            bound = attributes[name] = StaticFunction(MethodType(fn, instance))
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        return to_static, (self.__wrapped__,)  # a copy traces its own tensors

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or name == "_static_caches":
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)


def _called(static: StaticFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[Tensor] = []
    program, _, replay = _entry(static, current(), args, kwargs, tensors)
    if replay is None or not isinstance(program, Program):
        args, kwargs = mapped(from_host, (args, kwargs), np.ndarray)
        return static.__wrapped__(*args, **kwargs)
    return program._run(replay, tensors)


call_static = primitive(_called)
"""With no interpreter it is passed over, as it costs as much as a replayed op."""


@Tracer.handles(call_static)
def _in_line(tracer: Tracer, static: StaticFunction, args: Any, kwargs: Any) -> Any:
    return static.__wrapped__(*args, **kwargs)


def _entry(
    static: StaticFunction,
    context: Context,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tensors: list[Tensor],
) -> _Entry:
    """The cache's entry for these arguments, whose tensors are added to `tensors`."""
    tree = None  # tensors by position, the usual call, need no walk
    if kwargs or not all(map(_is_tensor, args)):
        tree = flatten((args, kwargs), tensors)
    else:
        tensors += args
    key = [tree, context.modes.grad_enabled, context.modes.autocast]
    for x in tensors:
        key += x._spec, x._node is None
    caches, signature = static._static_caches, tuple(key)
    cache = caches.get(context) or caches.setdefault(context, {})
    if (entry := cache.get(signature)) is not None:
        program, watch, replay = entry
        if (replay is None or program._fits()) and watch.unchanged():  # type: ignore[union-attr]
            if len(cache) > 1:
                cache[signature] = cache.pop(signature)
            return entry
        del cache[signature]
    entry, lasts = _traced(static.__wrapped__, tree or flatten((args, kwargs), []), tensors)
    if lasts:
        if len(cache) >= MAX_PROGRAMS:
            del cache[next(iter(cache))]
        cache[signature] = entry
    return entry


def _traced(fn: Callable[..., Any], tree: Tree, tensors: list[Tensor]) -> tuple[_Entry, bool]:
    """A new entry, and whether it may be used again."""
    roots = [fn, *tree.statics()]
    watch = Watch(roots)
    name, names = getattr(fn, "__name__", type(fn).__name__), watch.names
    if hasattr(fn, "named_parameters"):  # a tied weight goes by the module's name for it
        names |= {id(x): path for path, x in fn.named_parameters()}
    inputs = [Value(x._spec, x._node is not None) for x in tensors]
    try:
        program = Program(*trace(fn, name, tree, inputs, names))
    except Unrepeatable as reason:
        watch.settle()
        return (Unrepeatable(f"{reason} {reason.__cause__ or ''}".rstrip()), watch, None), True
    # If it has stored a traced tensor and the next call reads that, tracing raises, where a
    # replay would silently start from the old state.
    stored = watch.settle() and Watch(roots).traced - watch.traced
    return (program, watch, program._replay(current())), not stored


def to_static(fn: Callable[..., Any]) -> StaticFunction:
    """Traces a function or a module once for each signature, and replays it after that.

    Values, layouts, gradients and random draws are those of `fn`. Tensors among the arguments are
    inputs; other tensors that it uses, such as parameters, are read anew on every call. Python
    code runs only while tracing, so use `cond` and `while_loop` to branch on a tensor.

    >>> import autodist as ad
    >>> scale = ad.to_tensor(2.0)
    >>> scaled = ad.to_static(lambda x: x * scale + 1)
    >>> scaled(ad.arange(3)).tolist()
    [1.0, 3.0, 5.0]
    >>> scale *= 10
    >>> scaled(ad.arange(3)).tolist()
    [1.0, 21.0, 41.0]
    """
    if not callable(fn):
        raise TypeError(f"to_static: fn is {fn!r}; give a function or a module.")
    if isinstance(fn, StaticFunction):
        return fn
    if not is_module(fn):
        return StaticFunction(fn)
    # It is the module in all but its call, so a parent, a plan or a checkpoint treats it as one.
    static: Any = object.__new__(_static_class(type(fn)))  # type: ignore[arg-type]
    static.__dict__, static.__wrapped__, static._static_caches = vars(fn), fn, WeakKeyDictionary()
    return static


@lru_cache(maxsize=256)
def _static_class(kind: type) -> type:
    members = {"__slots__": ("__wrapped__", "_static_caches"), "__module__": __name__}
    return type(kind.__name__, (StaticFunction, kind), members)
