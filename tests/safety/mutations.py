"""Small, hostile changes to a valid model and its feeds. Each function makes one, or none if it finds no place."""

import numpy as np
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

INTEGERS = (0, 0, 1, 1, -1, -1, 2, -2, 3, 5, -7, 63, 64, 65, 1000, 70_000, 2**31 - 1, 2**31, -(2**31), 2**32, 2**40)
INTEGERS += (2**62, -(2**62), 2**63 - 1, 2**63 - 2, -(2**63), 1 - 2**63)
FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 1e-3, 1e-45, 1e5, 3e9, -3e9, 1e19, 3e38, -3e38, np.inf, -np.inf, np.nan)
WORDS = (b"", b"\xff{}", b"SAME_UPPER", b"SAME_LOWER", b"VALID", b"reflect", b"wrap", b"edge", b"cubic", b"linear")
WORDS += (b"add", b"mul", b"max", b"reverse", b"bidirectional", b"ii->i", b"...a,b", b"->")
TYPES = (*range(1, 8), *range(9, 14), TensorProto.BFLOAT16)


def graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from graphs(attribute.g)


def _some(rng, items):
    """A list of one item, or of none."""
    items = list(items)
    return [rng.choice(items)] if items else []


def _nodes(model):
    return [node for graph in graphs(model.graph) for node in graph.node]


def _names(graph):
    return [x.name for x in (*graph.input, *graph.initializer)] + [name for node in graph.node for name in node.output]


def _with_extremes(rng, array):
    array = array.copy()
    flat, pool = array.reshape(-1), INTEGERS if array.dtype.kind in "iub" else FLOATS
    places = slice(None) if rng.random() < 0.3 or not flat.size else rng.randrange(flat.size)
    with np.errstate(all="ignore"):
        flat[places] = np.array(rng.choice(pool)).astype(array.dtype)
    return array


def _reshaped(rng, array):
    shape, axis = list(array.shape), rng.randint(0, array.ndim)
    shape[axis : axis + rng.choice((0, 1, 1, 1))] = rng.choice(([], [0], [0], [1], [1], [2], [3], [17], [1] * 40))
    return np.resize(array, shape[:64])


def _retyped(rng, array):
    with np.errstate(all="ignore"):
        return array.astype(helper.tensor_dtype_to_np_dtype(rng.choice(TYPES)))


def _changed(rng, array):
    return rng.choice((_with_extremes,) * 5 + (_reshaped,) * 3 + (_retyped,))(rng, array)


def _tensors(model):
    found = [tensor for graph in graphs(model.graph) for tensor in graph.initializer]
    return found + [x.t for node in _nodes(model) for x in node.attribute if x.HasField("t")]


def change_constant(rng, model, feeds):
    for tensor in _some(rng, (x for x in _tensors(model) if x.data_type in TYPES)):
        tensor.CopyFrom(numpy_helper.from_array(_changed(rng, numpy_helper.to_array(tensor)), tensor.name))


def change_feed(rng, model, feeds):
    """Change a feed, which compiled code meets only at run time. Its declaration goes, or it would be refused."""
    for value in _some(rng, (x for x in model.graph.input if isinstance(feeds[-1].get(x.name), np.ndarray))):
        if feeds[-1][value.name].dtype.kind in "iubf":
            feeds[-1][value.name] = _changed(rng, feeds[-1][value.name])
            value.ClearField("type")


def vary_integers(rng, model, feeds):
    """Add many runs of one program. Sizes overflow only when several of them are extreme at once."""
    first = feeds[-1]
    names = [name for name, x in first.items() if isinstance(x, np.ndarray) and x.dtype.kind == "i" and x.size <= 64]
    for _ in range(40 if names else 0):
        feeds.append(dict(first))
        for name in rng.choices(names, k=rng.choice((1, 2, 3, 6))):
            feeds[-1][name] = _with_extremes(rng, feeds[-1][name])


def feed_to_constant(rng, model, feeds):
    for value in _some(rng, (x for x in model.graph.input if isinstance(feeds[-1].get(x.name), np.ndarray))):
        model.graph.initializer.append(numpy_helper.from_array(feeds[-1][value.name], value.name))
        for each in feeds:
            each.pop(value.name, None)
        model.graph.input.remove(value)


def _set(rng, attribute):
    if attribute.type == AttributeProto.INT:
        attribute.i = rng.choice(TYPES if attribute.name in ("to", "dtype") and rng.random() < 0.7 else INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = rng.choice(FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = rng.choice(WORDS)
    elif attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS):
        field, pool = {6: ("floats", FLOATS), 7: ("ints", INTEGERS), 8: ("strings", WORDS)}[attribute.type]
        items = list(getattr(attribute, field)) or [pool[2]] * rng.choice((1, 2, 2, 4))
        at = rng.randrange(len(items))
        items[at : at + 1] = [rng.choice(pool)] * rng.choice((1, 1, 1, 1, 1, 0, 2))
        attribute.ClearField(field)
        getattr(attribute, field).extend(items)


def change_attribute(rng, model, feeds):
    """Change an attribute that a node has, or that its operator could have."""
    for node in _some(rng, (node for node in _nodes(model) if defs.has(node.op_type, node.domain))):
        for name, wanted in _some(rng, sorted(defs.get_schema(node.op_type, node.domain).attributes.items())):
            given = next((x for x in node.attribute if x.name == name), None)
            if given is not None and rng.random() < 0.1:
                node.attribute.remove(given)
            else:
                _set(rng, node.attribute.add(name=name, type=int(wanted.type)) if given is None else given)


def rewire(rng, model, feeds):
    for graph in _some(rng, graphs(model.graph)):
        for node in _some(rng, graph.node):
            names, at = rng.choice((node.input,) * 5 + (node.output,)), rng.randint(0, len(node.input))
            other = rng.choice([*_names(graph), *_names(model.graph), ""])
            names[at : at + rng.choice((0, 1, 1, 1))] = [other] * rng.choice((0, 1, 1, 1))


def change_operator(rng, model, feeds):
    for node in _some(rng, _nodes(model)):
        fitting = {
            x.name for x in defs.get_all_schemas() if not x.domain and x.min_input <= len(node.input) <= x.max_input
        }
        node.op_type = rng.choice(sorted(fitting))
        del node.attribute[:]


def change_interface(rng, model, feeds):
    for graph in _some(rng, graphs(model.graph)):
        values = rng.choice((graph.input, graph.output, graph.output))
        for value in _some(rng, values):
            match rng.randrange(5):
                case 0:
                    values.remove(value)
                case 1:
                    values.add(name=rng.choice(_names(graph) or [""]))
                case 2:
                    value.name = rng.choice(_names(graph) or [""])
                case 3:
                    value.type.tensor_type.elem_type = rng.randrange(30)
                case 4:
                    value.type.tensor_type.shape.dim.add(dim_value=rng.choice(INTEGERS))


def misdeclare_constant(rng, model, feeds):
    for tensor in _some(rng, _tensors(model)):
        if rng.random() < 0.3:
            tensor.data_type = rng.randrange(30)
        else:
            tensor.dims[rng.randint(0, len(tensor.dims)) :] = [rng.choice(INTEGERS) for _ in range(rng.randint(1, 3))]


def change_opset(rng, model, feeds):
    for opset in _some(rng, model.opset_import):
        opset.version = rng.choice((*range(1, 30), *INTEGERS[-3:]))


WEIGHTS = {change_constant: 6, change_feed: 9, feed_to_constant: 3, change_attribute: 9, rewire: 3}
WEIGHTS |= {vary_integers: 4, change_operator: 2, change_interface: 1, change_opset: 1, misdeclare_constant: 0.5}


def change_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(data) + 1)
        removed, added = rng.choice(((1, 1),) * 8 + ((1, 0), (0, 1), (len(data), 0)))
        data[at : at + removed] = bytes([rng.choice((0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)))]) * added
    return bytes(data)
