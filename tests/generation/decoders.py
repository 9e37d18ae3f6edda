"""Tiny step decoders in the exporters' layouts, and the Python loop around one."""

import copy

import numpy as np
import onnx

import cudaep

VOCABULARY, HEADS, SIZE = 24, 2, 8
WIDTH = HEADS * SIZE

_SELF_ATTENTION = """
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    q1 = Reshape(q, split)  k1 = Reshape(k, split)  v1 = Reshape(v, split)
    q2 = Transpose<perm = [0, 2, 1, 3]>(q1)  k2 = Transpose<perm = [0, 2, 1, 3]>(k1)
    v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
    k3 = CastLike(k2, KEY)  v3 = CastLike(v2, KEY)
    NEWKEY = Concat<axis = 2>(KEY, k3)  NEWVALUE = Concat<axis = 2>(VALUE, v3)
    keys = Cast<to = 1>(NEWKEY)  values = Cast<to = 1>(NEWVALUE)
    turned = Transpose<perm = [0, 1, 3, 2]>(keys)  scores = MatMul(q2, turned)
    held = Shape(KEY)  seen = Gather(held, two)  after = Shape(keys)  total = Gather(after, two)
    columns = Range(zero, total, one)  rows = Range(seen, total, one)  rows1 = Unsqueeze(rows, second)
    causal = LessOrEqual(columns, rows1)
    MASK
    masked = Where(visible, scores, low)  weights = Softmax(masked)  mixed = MatMul(weights, values)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)  y = Reshape(back, join)
"""
_MASK = "given = Cast<to = 9>(attention_mask)  given1 = Unsqueeze(given, middle)  visible = And(causal, given1)"
_HEAD = "sum = Add(x, y)  hidden = Tanh(sum)  product = MatMul(hidden, head)  logits = Add(product, bias)"


def _model(inputs, outputs, body, kind="float", prefix=""):
    names = {"KEY": f"past_key_values.0.{prefix}key", "VALUE": f"past_key_values.0.{prefix}value"}
    names = {"NEWKEY": f"present.0.{prefix}key", "NEWVALUE": f"present.0.{prefix}value"} | names
    cache = f"{kind}[B, {HEADS}, P, {SIZE}]"
    text = f"""(int64[B, S] input_ids, {cache} KEY, {cache} VALUE {inputs})
        => (float[B, S, {VOCABULARY}] logits, {cache.replace("P", "T")} NEWKEY, {cache.replace("P", "T")} NEWVALUE
        {outputs}) {{ {body} }}"""
    for short, name in names.items():
        text = text.replace(short, f'"{name}"')
    return _with_weights(text)


def _with_weights(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]> main {text}')
    rng = np.random.default_rng(1)
    shapes = {"words": (VOCABULARY, WIDTH), "places": (256, WIDTH), "head": (WIDTH, VOCABULARY), "bias": (VOCABULARY,)}
    shapes |= dict.fromkeys(["wq", "wk", "wv"], (WIDTH, WIDTH))
    constants = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    constants |= {"split": [0, 0, HEADS, SIZE], "join": [0, 0, WIDTH], "second": [1], "middle": [1, 2]}
    constants |= {"zero": 0, "one": 1, "two": 2, "low": np.float32(-1e9)}
    used = {name: np.asarray(x) for name, x in constants.items() if name in text}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in used.items())
    return model


def _embedding(positions):
    return f"word = Gather(words, input_ids)  place = Gather(places, {positions})  x = Add(word, place)"


def optimum(kind="float"):
    body = _embedding("position_ids") + _SELF_ATTENTION.replace("MASK", _MASK) + _HEAD
    return _model(", int64[B, T] attention_mask, int64[B, S] position_ids", "", body, kind)


def without_mask():
    """It takes no padding, and gives only the last logits."""
    body = _embedding("cache_position") + _SELF_ATTENTION.replace("MASK", "visible = Identity(causal)")
    body += _HEAD.replace("logits", "all")
    body += """ n = Neg(num_logits_to_keep)  start = Reshape(n, second)  end = Constant<value_ints = [999]>()
        logits = Slice(all, start, end, second)"""
    return _model(", int64[S] cache_position, int64 num_logits_to_keep", "", body)


def genai():
    body = f"""x = Gather(words, input_ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        counts = ReduceSum(attention_mask, second)  lasts = Sub(counts, one)  seqlens = Cast<to = 6>(lasts)
        shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
        y, NEWKEY, NEWVALUE = com.microsoft.GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = {HEADS}>(
            q, k, v, KEY, VALUE, seqlens, total)  {_HEAD}"""
    return _model(", int64[B, T] attention_mask", "", body)


def merged():
    """Its cache of the encoder's states is empty in every call but the first, as in optimum's."""
    past, present, shape = '"past_key_values.0.encoder.key"', '"present.0.encoder.key"', f"float[B, 1, E, {WIDTH}]"
    body = f"""cross, {present} = If(use_cache_branch) <
        then_branch = a () => (kept, nothing) {{
            kept = Identity({past})  nothing = Constant<value = float[0, 1, 1, {WIDTH}] {{}}>() }},
        else_branch = b () => (made, copy) {{ made = Unsqueeze(encoder_hidden_states, second)  copy = Identity(made) }}>
        states = Squeeze(cross, second)  marks = Cast<to = 1>(encoder_attention_mask)  marks1 = Unsqueeze(marks, second)
        place = MatMul(marks1, states)  word = Gather(words, input_ids)  x = Add(word, place)"""
    body += _SELF_ATTENTION.replace("MASK", "visible = Identity(causal)") + _HEAD
    inputs = f""", float[B, E, {WIDTH}] encoder_hidden_states, int64[B, E] encoder_attention_mask, {shape} {past},
        bool[1] use_cache_branch"""
    return _model(inputs, f", {shape} {present}", body, prefix="decoder.")


def encoder():
    return _with_weights(
        f"""(int64[B, E] input_ids, int64[B, E] attention_mask) => (float[B, E, {WIDTH}] last_hidden_state) {{
            word = Gather(words, input_ids)  last_hidden_state = Sin(word) }}"""
    )


def edited(model, *replacements):
    """A copy with some of its text replaced, as onnx prints that."""
    bare = copy.deepcopy(model)
    del bare.graph.initializer[:]
    text = onnx.printer.to_text(bare)
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    changed = onnx.parser.parse_model(text)
    changed.graph.initializer.extend(model.graph.initializer)
    return changed


def python_loop(model, prompt, count, **context):
    """The greedy tokens for one prompt, and the first logits."""
    session = cudaep.InferenceSession(model, "cpu", "eager")
    names = [x.name for x in session.get_outputs()]
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]
    feeds = dict(context)
    feeds |= {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f2" if "16" in x.type else "f4") for x in pasts}
    seen, ids, logits = 0, list(prompt), []
    for step in range(count):
        places = np.arange(seen, seen := seen + len(ids))
        feeds |= {"input_ids": [ids], "attention_mask": [[1] * seen], "position_ids": places[None]}
        feeds |= {"cache_position": places, "use_cache_branch": step > 0, "num_logits_to_keep": 1}
        found = dict(zip(names, session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()}), strict=True))
        renewed = (name for name in names[1:] if not (step and "encoder" in name))
        feeds |= {name.replace("present", "past_key_values"): found[name] for name in renewed}
        logits.append(found["logits"][0, -1])
        ids = [logits[-1].argmax()]
    return np.argmax(logits, axis=1), logits[0]
