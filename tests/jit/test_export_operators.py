"""Single operators after `portable`: they keep to ONNX's types, and onnxruntime gives NumPy's result."""

import ast
import math
import pathlib

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import cudaep
from cudaep._building import OPSET, Builder, new_value
from cudaep._jit.exporting import portable
from cudaep._jit.exporting.kernels import KERNELS
from tests.jit.support import assert_same

onnxruntime = pytest.importorskip("onnxruntime")

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
FLOATS = ["f2", "f4", "f8"]
NUMBERS = INTEGERS + FLOATS
ALL = ["?", *NUMBERS]


def run(op_type, cases, **attributes):
    """The outputs of a node for each case, its operands and what it should give. Arrays are fed, at open lengths."""
    builder, feeds, outputs = Builder(), {}, []

    def value(operand):
        if not isinstance(operand, np.ndarray):
            return builder.constant(np.array(operand))
        feeds[name := f"x{len(feeds)}"] = operand
        return builder.input(name, operand.dtype, [None] * operand.ndim)

    for operands, wanted in cases:
        node = builder.node(op_type, list(map(value, operands)), len(wanted), **attributes)
        outputs += [(x, new_value(y.dtype, [None] * y.ndim)) for x, y in zip(node.outputs, wanted, strict=True)]
    for k, (_, output) in enumerate(outputs):
        output.name = f"y{k}"
    model = ir.to_proto(portable(builder.model(op_type, outputs)))
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def hold(op_type, function, operand_lists, **attributes):
    with np.errstate(all="ignore"):
        results = [function(*operands) for operands in operand_lists]
    results = [x if isinstance(x, tuple) else (x,) for x in results]
    found = run(op_type, zip(operand_lists, results, strict=True), **attributes)
    for ours, theirs in zip(found, (y for x in results for y in x), strict=True):
        assert_same(ours, theirs)


def sample(code, shape=(5, 8), seed=0):
    """Extremes, NaN, ties, and integers that differ only in their low halves."""
    dtype, rng = np.dtype(code), np.random.default_rng(seed)
    if dtype.kind == "f":
        return rng.choice(np.array([np.nan, np.inf, -np.inf, 0, *np.arange(-8, 8) / 4], dtype), shape)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.choice(np.array([low, low + 1, high, high - 2, high // 2 + 2, high // 2**32, 0, 1, 2, 3], dtype), shape)


@pytest.fixture
def have():
    """The types of onnxruntime's kernels, by operator and type parameter."""
    have = {}
    for kernel in onnxruntime.capi._pybind_state.get_all_opkernel_def():
        first, last = kernel.version_range
        if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "") and first <= OPSET <= last:
            for parameter, names in kernel.type_constraints.items():
                have.setdefault((kernel.op_name, parameter), set()).update(names)
    return have


def test_every_operator_that_jit_names_has_all_its_kernels_or_is_in_the_table(have):
    files = pathlib.Path(cudaep.__file__).parent.glob("_jit/**/*.py")
    texts = {x.value for file in files for x in ast.walk(ast.parse(file.read_text())) if isinstance(x, ast.Constant)}
    ours = {f"tensor({x})" for x in ("bool", "float16", "float", "double")}
    ours |= {f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (8, 16, 32, 64)}
    for op_type in {x for x in texts if isinstance(x, str) and onnx.defs.has(x, OPSET)} - KERNELS.keys():
        for formal in onnx.defs.get_schema(op_type, OPSET).inputs[:1]:
            assert formal.types & ours <= have.get((op_type, formal.type_str), set()), op_type


def test_the_table_of_kernels_is_onnxruntimes(have):
    for op_type, dtypes in KERNELS.items():
        formal = onnx.defs.get_schema(op_type, OPSET).inputs[op_type == "Where"]
        names = {f"tensor({ir.DataType.from_numpy(x).name.lower()})" for x in dtypes}
        assert names <= have[op_type, formal.type_str] & formal.types, op_type


FUNCTIONS = {"Tan": np.tan, "Atan": np.arctan, "Asin": np.arcsin, "Acos": np.arccos, "Sinh": np.sinh, "Cosh": np.cosh}
FUNCTIONS |= {"Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh, "Erf": np.vectorize(math.erf)}


@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_functions_of_float64_have_its_digits_and_special_values(op_type):
    near = 10.0 ** np.arange(-17, 0, 0.1)
    x = [
        [0, np.inf, np.nan, 710.4, 710.5],
        np.arange(0, 20, 0.003),
        10 ** np.arange(-307, 308, 0.3),
        1 + near,
        1 - near,
    ]
    x = np.concatenate([*x, np.arange(40) * np.pi / 2])
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        wanted = FUNCTIONS[op_type](x)
    (found,) = run(op_type, [([x], [wanted])])
    np.testing.assert_allclose(found, wanted, rtol=8 * np.finfo(float).eps, atol=0)
    np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize(
    ("op_type", "function", "codes"),
    [("Neg", np.negative, NUMBERS), ("Sign", np.sign, NUMBERS), ("Abs", np.abs, NUMBERS), ("Sinh", np.sinh, FLOATS)],
)
def test_operators_of_one_operand(op_type, function, codes):
    hold(op_type, function, [[sample(code)] for code in codes])


@pytest.mark.parametrize(
    ("op_type", "function", "codes"),
    [
        ("Max", np.maximum, ALL),
        ("Min", np.minimum, ALL),
        ("Less", np.less, ALL),
        ("Mul", np.multiply, ALL),
        ("MatMul", np.matmul, ALL),
    ],
)
def test_operators_of_two_operands(op_type, function, codes):
    hold(op_type, function, [[sample(code, (8, 8)), sample(code, (8, 8), 1)] for code in codes])


def test_where_takes_every_type():
    hold("Where", np.where, [[sample("?"), sample(code, seed=1), sample(code, seed=2)] for code in ALL])


def test_where_keeps_the_sign_of_zero():
    mask, zeros = np.array([True, True, False, False]), np.array([0.0, -0.0, 0.0, -0.0])
    pairs = [(zeros, -zeros), (zeros, 1.0), (1.0, zeros), (-0.0, zeros), (zeros, -0.0), (-0.0, 0.0)]
    cases = [([mask, *pair], [np.where(mask, *pair)]) for pair in pairs]
    assert [x.tobytes() for x in run("Where", cases)] == [x.tobytes() for _, (x,) in cases]


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "ufunc"),
    [("ReduceSum", np.add), ("ReduceProd", np.multiply), ("ReduceMax", np.maximum), ("ReduceMin", np.minimum)],
)
def test_reductions_wrap_and_pass_nan_on(op_type, ufunc, keepdims):
    operands = [[sample(code), [1]] for code in ALL if code != "?" or ufunc.identity is None]
    operands += [[sample(code, (2, 3, 9)), axes] for code in ("i8", "f8") for axes in ([0], [0, 2], [0, 1, 2])]
    operands += [[sample("i8", (0, 2)), [k]] for k in ([1] if ufunc.identity is None else [0, 1])]
    hold(op_type, lambda x, k: ufunc.reduce(x, tuple(k), x.dtype, keepdims=bool(keepdims)), operands, keepdims=keepdims)


@pytest.mark.parametrize(("op_type", "function"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_the_position_of_an_extreme_is_the_first_nans(op_type, function):
    hold(op_type, lambda x: function(x, 1), [[sample(code, (20, 8))] for code in ALL], axis=1, keepdims=0)


def test_sorting_is_stable_and_puts_nan_last():
    def sort(x, count):
        order = np.argsort(x, kind="stable")[..., : count[0]]
        return np.take_along_axis(x, order, -1), order

    operands = [[sample(code, (3, 40)), [40]] for code in ALL]
    operands += [[sample("f8", 40), [3]], [sample("f8", (0, 2)), [2]]]
    hold("TopK", sort, operands, largest=0)


def test_unique_elements_and_rows():
    def unique(x):
        return np.unique(x, True, True, True, axis=0 if x.ndim > 1 else None)

    operands = [[sample(code, n)] for code in ALL for n in (40, 0)] + [[sample("u8", (40, 2))], [np.eye(3)[[1, 0, 1]]]]
    hold("Unique", unique, operands, axis=0)


def test_integer_powers_are_exact():
    operands = [[sample(code), np.maximum(sample(code, 8, 1), 0)] for code in INTEGERS]
    operands += [[sample("i8"), n] for n in (0, 1, 39)] + [[3, np.arange(70)], [sample("i8", 0), sample("i8", 0)]]
    hold("Pow", np.power, operands)


def test_integer_remainders_are_exact():
    operands = [[sample(code), np.array(7, code)] for code in INTEGERS]
    hold("Mod", np.fmod, operands, fmod=1)
    hold("Mod", np.mod, operands)


@pytest.mark.parametrize("code", ["u1", "i1", "u2", "u4"])
def test_a_float_keeps_its_low_bits_as_a_narrow_integer(code):
    operands = [[np.tile(np.array([-1.5, 300.7, 6e4, 0.9], x), 9)] for x in FLOATS]
    hold("Cast", lambda x: x.astype(np.int64).astype(code), operands, to=ir.DataType.from_numpy(np.dtype(code)))


def test_ranges_of_large_integers_are_exact():
    bounds = [(2**62 + 1, 2**62 + 4, 1), (0, 2**62 + 1, 2**61), (5, -3, -2), (5, 3, 2), (-2, 3, 1)]
    operands = [list(map(np.array, x)) for x in bounds] + [[np.array(-2), np.array(3), 1]]
    hold("Range", lambda *x: np.array(range(*map(int, x)), np.int64), operands)


@pytest.mark.parametrize(
    ("name", "ufunc"), [("add", np.add), ("mul", np.multiply), ("max", np.maximum), ("min", np.minimum)]
)
def test_scatters_with_a_reduction(name, ufunc):
    def scatter(x, indices, updates):
        ufunc.at(x := x.copy(), indices[:, 0], updates)
        return x

    indices = np.array([[0], [2], [0], [-1]])
    hold("ScatterND", scatter, [[sample(x), indices, sample(x, (4, 8), 1)] for x in ALL], reduction=name)


def test_operators_that_move_or_accumulate_take_every_type():
    hold("CumSum", lambda x, k: np.cumsum(x, k, x.dtype), [[sample(code), 1] for code in NUMBERS])
    hold("Trilu", np.triu, [[sample(code)] for code in ALL])
    hold("Pad", lambda x, _: np.pad(x, 1), [[sample(code), [1] * 4] for code in ALL])
    hold("Tile", np.tile, [[sample(code), [1, 2]] for code in ALL])
    hold("NonZero", lambda x: np.array(x.nonzero()), [[sample(code)] for code in ALL])


def test_products_with_vectors_and_empty_operands():
    sizes = [((3,), (2, 3, 4)), ((2, 4, 3), (3,)), ((3,), (3,)), ((0, 2), (2,)), ((2, 0), (0,)), ((0,), (0, 2))]
    hold("MatMul", np.matmul, [[np.ones(a), np.ones(b)] for a, b in sizes])
