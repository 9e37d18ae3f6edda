"""Python's numbers and NumPy's scalars take their input's type, and an integer type gets them exactly."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import cudaep
from tests.session.support import assert_fails, assert_same, f32, parse, run

TOP, ODD = 2**64 - 1, 2**53 + 1


def echo(declared):
    return cudaep.InferenceSession(parse(f"({declared} x) => (y) {{ y = Identity(x) }}"), "cpu", "eager")


@pytest.mark.parametrize(
    ("declared", "feed", "expected"),
    [
        ("uint64", TOP, TOP),
        ("uint64[N]", [TOP, ODD, 0], [TOP, ODD, 0]),
        ("uint64[N]", (TOP, True, 2.0), [TOP, 1, 2]),
        ("uint64[N]", range(2**63 - 1, 2**63 + 1), [2**63 - 1, 2**63]),
        ("uint64[N]", [np.uint64(TOP), np.int64(ODD), np.array(ODD)], [TOP, ODD, ODD]),
        ("uint64[N, 1]", [[TOP], [ODD]], [[TOP], [ODD]]),
        ("uint64[N, 1]", [np.uint64([TOP]), np.int64([ODD]), [1.0]], [[TOP], [ODD], [1]]),
        ("int64[N]", [ODD, 1.0, -(2**63), 2**63 - 1], [ODD, 1, -(2**63), 2**63 - 1]),
        ("int64[N]", [np.uint64(ODD), -ODD], [ODD, -ODD]),
        ("int64[N]", [ml_dtypes.bfloat16(2), np.float16(3), ODD], [2, 3, ODD]),
        ("int64[N]", [], []),
        ("int32", np.int64(7), 7),
        ("int64", np.uint8(200), 200),
        ("int64[1]", np.float32(3), [3]),
        ("bool", np.int64(1), True),
        ("bool[N]", [np.True_, 0.0], [True, False]),
        ("float", np.float64(0.1), float(np.float32(0.1))),
        ("float", np.int64(3), 3),
        ("float", np.True_, 1),
        ("float", ml_dtypes.bfloat16(1.5), 1.5),
        ("float[N]", [ml_dtypes.bfloat16(1.5), 257, np.longdouble(0.25)], [1.5, 257, 0.25]),
        ("double", np.float32(0.5), 0.5),
        ("double[N]", [2**70, 0.5], [2**70, 0.5]),
        ("float16[N]", [-1e9, np.float64(-1e9)], [-np.inf, -np.inf]),
        ("bfloat16", np.float16(1.5), 1.5),
    ],
    ids=repr,
)
def test_numbers_take_the_inputs_type(declared, feed, expected):
    code = onnx.TensorProto.DataType.Value(declared.partition("[")[0].upper())
    (y,) = run(echo(declared), x=feed)
    assert y.dtype == onnx.helper.tensor_dtype_to_np_dtype(code)
    assert y.tolist() == expected


@pytest.mark.parametrize(
    ("declared", "feed", "words"),
    [
        ("uint64[N]", [TOP + 1, 1], f"fit uint64, found {TOP + 1}"),
        ("uint64[N]", [TOP, -1], "fit uint64, found -1"),
        ("uint64", np.int8(-1), "fit uint64, found -1"),
        ("int64[N]", [-(2**63) - 1, 1.0], f"fit int64, found {-(2**63) - 1}"),
        ("int64[N]", [ODD, 0.5], "fit int64, found 0.5"),
        ("int64", np.uint64(2**63), f"fit int64, found {2**63}"),
        ("int64", np.float64(2**63), "fit int64"),
        ("int64", np.float32("nan"), "fit int64, found nan"),
        ("int64", np.inf, "fit int64, found inf"),
        ("int64", np.timedelta64(1, "ns"), "found timedelta64"),
        ("int64[N]", [1, None], "found object"),
        ("int8", np.int64(128), "fit int8, found 128"),
        ("bool", np.int64(2), "0 or 1, found 2"),
        ("double", 2**2000, "an integer of 2001 bits"),
        ("float", np.complex64(1), "found complex64"),
        ("float", np.str_("1"), "found <U1"),
        ("float", np.array(1.0), "astype('float32')"),
    ],
    ids=lambda x: repr(x)[:40],
)
def test_what_does_not_fit_is_named(declared, feed, words):
    assert_fails(lambda: run(echo(declared), x=feed), "'x'", words)


def test_the_items_of_a_sequence():
    assert_same(run(echo("seq(uint64[N])"), x=[[TOP, ODD], [1]]), [[np.uint64([TOP, ODD]), np.uint64([1])]])
    assert_same(run(echo("seq(float)"), x=list(np.linspace(0, 1, 3))), [[np.array(x) for x in f32(0, 0.5, 1)]])


def test_an_input_without_a_type():
    session = echo("")
    assert_same(run(session, x=[TOP, ODD]), [np.uint64([TOP, ODD])])
    assert_same(run(session, x=[np.uint64(ODD), -1]), [np.int64([ODD, -1])])
    assert_same(run(session, x=np.float16(2)), [np.array(2, np.float16)])
    assert_fails(lambda: run(session, x=[TOP, -1]), "found -1")


def test_a_map_of_numpy_scalars():
    (y,) = run(echo("map(int64, float)"), x={np.int64(ODD): np.float32(0.5)})
    assert [(type(key), key, type(value), value) for key, value in y.items()] == [(int, ODD, float, 0.5)]
