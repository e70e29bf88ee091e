"""A strict stand-in for what CuPy does not bind of cuBLAS: a C library that calls back here."""

import ctypes
from functools import cache
from itertools import count

from tests.cuda import emulator, stand_in

# As the headers declare them, with `void*` for every pointer.
PARAMETERS = {
    "cublasLtCreate": "void*",
    "cublasLtMatmulDescCreate": "void* int int",
    "cublasLtMatmulDescSetAttribute": "void* int void* long",
    "cublasLtMatmulPreferenceCreate": "void*",
    "cublasLtMatmulPreferenceSetAttribute": "void* int void* long",
    "cublasLtMatrixLayoutCreate": "void* int long long long",
    "cublasLtMatrixLayoutDestroy": "void*",
    "cublasLtMatmulAlgoGetHeuristic": "void* " * 7 + "int void* void*",
    "cublasLtMatmul": "void* " * 14 + "long void*",
    "cublasGemmGroupedBatchedEx": "void* " * 8
    + "int void* void* int void* void* void* int void* int void* int",
}
ATTRIBUTE_BYTES = {
    "operation": {3: 4, 4: 4, 7: 4, 8: 8},
    "limits": {1: 8, 3: 4, 5: 4, 6: 4, 7: 4, 8: 4},
}
INVALID_VALUE = 7

objects, numbers = {}, count(1)


def word(address):
    return ctypes.c_uint64.from_address(address)


def create(where, value):
    word(where).value = number = next(numbers)
    objects[number] = value


def set_attribute(target, attribute, address, size):
    assert ATTRIBUTE_BYTES[objects[target]["kind"]][attribute] == size
    objects[target][attribute] = int.from_bytes(ctypes.string_at(address, size), "little")


def choose(handle, operation, a, b, c, d, limits, wanted, results, found):
    assert objects[handle] == "handle" and wanted == 1 and objects[limits][3] == 2
    word(results).value = hash((objects[a], objects[b], objects[c], objects[d])) % 2**63
    word(results + 64).value = objects[limits][1]
    ctypes.c_int.from_address(found).value = 1


def multiply(
    handle, operation, alpha, x, a, y, b, beta, z, c, out, d, algorithm, space, room, stream
):
    settings, layouts = objects[operation], tuple(objects[each] for each in (a, b, c, d))
    assert objects[handle] == "handle" and settings["types"] == (68, 0) and settings[7] == 4
    assert word(algorithm).value == hash(layouts) % 2**63, "an algorithm for other sizes"
    assert space and room >= word(algorithm + 64).value and stream == stand_in.stream.ptr
    assert not any(address % 16 for address in (x, y, z, out, settings[8]))

    def read(address, layout, flip=False):
        kind, rows, columns, leading = layout
        found = stand_in.matrices(address, kind, leading, 0, rows, columns, 1)[0]
        return found.T if flip else found

    factors = read(x, layouts[0], settings.get(3)), read(y, layouts[1], settings.get(4))
    result, (kind, rows, _, _) = read(out, layouts[3]), layouts[3]
    assert result.shape == (factors[0].shape[0], factors[1].shape[1])
    scales = [ctypes.c_float.from_address(each).value for each in (alpha, beta)]
    bias = read(settings[8], (kind, rows, 1, rows)).astype("float32")
    stand_in.multiply("cublasLtMatmul", *factors, result, "float32", *scales, bias)


def multiply_groups(handle, *arguments):
    *head, alphas, a, a_kind, lda, b, b_kind, ldb, betas, c, c_kind, ldc = arguments[:-3]
    groups, group_sizes, compute = arguments[-3:]
    assert stand_in.device.cublas_stream == stand_in.stream.ptr
    assert handle == 1 and a_kind == b_kind == c_kind
    assert (compute, a_kind) in [(70, 1), (68, 0), (77, 0), (68, 2), (68, 14)]
    scalar, wide = (ctypes.c_double, "float64") if compute == 70 else (ctypes.c_float, "float32")

    def column(address, kind=ctypes.c_int):
        return (kind * groups).from_address(address)[:]

    def read(address, leading, rows, columns, flip=False):
        assert address % 16 == 0
        sizes = (columns, rows) if flip else (rows, columns)
        found = stand_in.matrices(address, a_kind, leading, 0, *sizes, 1)[0]
        return found.T if flip else found

    assert set(column(group_sizes)) == {1}
    places = zip(
        *(zip(column(x, ctypes.c_long), column(ld)) for x, ld in [(a, lda), (b, ldb), (c, ldc)])
    )
    scales = zip(column(alphas, scalar), column(betas, scalar))
    for index, (flip_x, flip_y, m, n, k) in enumerate(zip(*map(column, head))):
        x, y, out = next(places)
        factors = read(*x, m, k, flip_x), read(*y, k, n, flip_y)
        name, first = "cublasGemmGroupedBatchedEx", int(index == 0)
        stand_in.multiply(name, *factors, read(*out, m, n), wide, *next(scales), count=first)


FUNCTIONS = {
    "cublasLtCreate": lambda where: create(where, "handle"),
    "cublasLtMatmulDescCreate": lambda where, *types: create(
        where, {"kind": "operation", "types": types}
    ),
    "cublasLtMatmulDescSetAttribute": set_attribute,
    "cublasLtMatmulPreferenceCreate": lambda where: create(where, {"kind": "limits"}),
    "cublasLtMatmulPreferenceSetAttribute": set_attribute,
    "cublasLtMatrixLayoutCreate": lambda where, *layout: create(where, layout),
    "cublasLtMatrixLayoutDestroy": objects.pop,
    "cublasLtMatmulAlgoGetHeuristic": choose,
    "cublasLtMatmul": multiply,
    "cublasGemmGroupedBatchedEx": multiply_groups,
}


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))
@stand_in.metered
def receive(name, words):
    name = name.decode()
    try:
        FUNCTIONS[name](*words[: len(PARAMETERS[name].split())])
    except (AssertionError, LookupError, ValueError):
        return INVALID_VALUE
    return 0


@cache
def path():
    code = 'extern "C" { int (*receiver)(const char*, const long*);\n'
    for name, kinds in PARAMETERS.items():
        declared = ", ".join(f"{kind} p{at}" for at, kind in enumerate(kinds.split()))
        words = ", ".join(f"long(p{at})" for at in range(len(kinds.split())))
        body = f'const long words[] = {{{words}}}; return receiver("{name}", words);'
        code += f"int {name}({declared}) {{ {body} }}\n"
    library = emulator.build(code + "}")
    ctypes.c_void_p.in_dll(library, "receiver").value = ctypes.cast(receive, ctypes.c_void_p).value
    return library._name
