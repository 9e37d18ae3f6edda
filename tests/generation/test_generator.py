"""`cudaep.Generator`, against the Python loop around the same decoder."""

import functools
import gc
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import cudaep
from cudaep._execution import program_files
from cudaep._generation import generator as module
from cudaep._generation.last_position import LAST, keep_last_position
from tests.generation import decoders
from tests.generation.decoders import edited, python_loop

PROMPTS = [[3, 1, 4, 1, 5], [9, 2], [6, 5, 3, 5, 8], [7]]


@pytest.fixture
def eager(monkeypatch):
    """For the tests of what is fed, which need not wait for a compiler."""
    new = module.Specialization
    monkeypatch.setattr(module, "Specialization", lambda *x: new(*x[:-1], x[-1] | {"tier": "eager"}))


@pytest.fixture(scope="module")
def generator_on():
    """One generator for each device, so that it is compiled once."""
    made = functools.cache(lambda device: cudaep.Generator(decoders.optimum(), device=device))
    yield made
    made.cache_clear()


def expected(model, prompts, count):
    return np.array([python_loop(model, prompt, count)[0] for prompt in prompts])


def padded(side):
    ids = np.array([np.pad(x, (5 - len(x), 0) if side == "left" else (0, 5 - len(x))) for x in PROMPTS])
    return {"input_ids": ids, "attention_mask": ids > 0}


def test_one_program_serves_every_prompt_and_setting(generator_on, device, monkeypatch):
    generator, model = generator_on(device), decoders.optimum()
    assert_array_equal(generator.generate([[7]], 3), expected(model, [[7]], 3))
    monkeypatch.setattr(program_files.ProgramFiles, "program", None)
    monkeypatch.setattr(module, "Specialization", None)
    found = generator.generate(np.array(PROMPTS[:1], np.int32), max_new_tokens=9, eos=[100, 101])
    assert type(found) is np.ndarray and found.dtype == np.int64
    assert_array_equal(found, expected(model, PROMPTS[:1], 9))
    sampled = [generator.generate([9, 2], 8, temperature=2, top_k=9, top_p=0.9, seed=x).tolist() for x in (1, 2, 1)]
    assert sampled[0] == sampled[2] != sampled[1]
    unseeded = generator.generate([9, 2], 8, temperature=2, top_k=9, top_p=0.9)
    seed = generator.last_run.seed
    assert_array_equal(generator.generate([9, 2], 8, temperature=2, top_k=9, top_p=0.9, seed=seed), unseeded)


def test_the_cache_stays_on_the_device_and_grows_in_place(generator_on, device):
    generator, costs = generator_on(device), []
    for count in (2, 2, 20):
        generator.generate(PROMPTS[:1], count)
        costs.append(generator.last_run)
    assert costs[2].trips == 20 and costs[2].bytes_to_device == costs[1].bytes_to_device < 512
    assert costs[2].bytes_to_host < 8 * 20 + 64
    caches = [line for line in generator._latest.explain().splitlines() if line.split()[0].startswith("cache")]
    assert len(caches) == 2 and all("buffer, updated in place" in line for line in caches)


def test_a_stream_runs_one_step_for_each_token(generator_on, device):
    generator = generator_on(device)
    stream = generator.stream(PROMPTS[:1], 10**9)
    found = [next(stream).tolist() for _ in range(30)]
    assert generator.last_run.trips == 30 and generator.last_run.bytes_to_host < 30 * 64
    assert found == generator.generate(PROMPTS[:1], 30).T.tolist()
    options = {"max_new_tokens": 6, "temperature": 1.5, "seed": 3}
    assert_array_equal(list(generator.stream([7], **options)), generator.generate([7], **options).T)


def test_a_padded_batch_is_compiled_too():
    model = decoders.genai()
    assert_array_equal(cudaep.Generator(model, device="cpu").generate(PROMPTS, 6), expected(model, PROMPTS, 6))


@pytest.mark.parametrize(
    "model",
    [decoders.optimum(), decoders.optimum("float16"), decoders.genai(), decoders.without_mask()],
    ids=["optimum", "float16", "genai", "without a mask"],
)
def test_padding_changes_no_token(model, eager):
    generator, wanted = cudaep.Generator(model, device="cpu"), expected(model, PROMPTS, 5)
    assert len(np.unique(wanted)) > 4
    assert_array_equal(generator.generate(**padded("left"), max_new_tokens=5), wanted)
    assert_array_equal(list(generator.stream(**padded("right"), max_new_tokens=5)), wanted.T)
    assert_array_equal(generator.generate(PROMPTS[1:], 5), wanted[1:])


def from_last_position(operation, shape):
    """The changes after which a decoder itself picks the last position, before its last product."""
    picking = f"""end = Constant<value_ints = [999]>()  start = Constant<value_ints = [-1]>()
        index = Constant<value_int = -1>()  axes = Constant<value_ints = [1]>()  last = {operation}"""
    return ("product = MatMul (hidden,", f"{picking}  product = MatMul (last,"), ("[B,S,24]", shape)


VARIANTS = {
    "logits of one position": from_last_position("Slice(hidden, start, end, axes)", "[B,1,24]"),
    "logits without positions": from_last_position("Gather<axis = 1>(hidden, index)", "[B,24]"),
    "one row": [("[B,", "[1,")],
    "one token": [("[B,S", "[B,1")],
    "int32": [("int64[B,S] input_ids", "int32[B,S] input_ids")],
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("make", [decoders.optimum, decoders.genai])
def test_other_shapes_and_types_change_no_token(make, variant, eager):
    generator = cudaep.Generator(edited(make(), *VARIANTS[variant]), device="cpu")
    wanted = expected(make(), PROMPTS[:2], 3)
    assert_array_equal(generator.generate(PROMPTS[:2], 3), wanted)
    assert_array_equal(list(generator.stream(PROMPTS[:2], 3)), wanted.T)


def test_a_mask_that_the_model_ignores_hides_no_padding(eager):
    ignoring = ("given = Cast <to: int = 9> (attention_mask)", "given = Shape(attention_mask)")
    model = edited(decoders.optimum(), ignoring, ("And (causal, given1)", "Identity(causal)"))
    model = edited(model, ("given1 = Unsqueeze (given, middle)", ""))
    assert_array_equal(cudaep.Generator(model, device="cpu").generate(PROMPTS[:2], 4), expected(model, PROMPTS[:2], 4))


def test_open_sizes_of_heads_follow_from_the_weights_or_the_settings(tmp_path, eager):
    opening, file = ("[B,2,P,8]", "[B,H,P,D]"), tmp_path / "model.onnx"
    generator = cudaep.Generator(edited(decoders.genai(), opening), device="cpu")
    assert_array_equal(generator.generate([7], 3), expected(decoders.genai(), [[7]], 3))
    onnx.save(edited(decoders.optimum(), opening), file)
    with pytest.raises(cudaep.Error, match=r"\['B', 'H', 'P', 'D'\].*config\.json"):
        cudaep.Generator(file, device="cpu")
    (tmp_path / "config.json").write_text(json.dumps({"num_key_value_heads": 2, "head_dim": 8}))
    assert_array_equal(cudaep.Generator(file, device="cpu").generate([7], 3), expected(decoders.optimum(), [[7]], 3))


def test_a_mask_may_be_of_floats_and_its_padding_negative(generator_on):
    generator = generator_on("cpu")
    found = generator.generate([[-100, 9, 2]], 3, attention_mask=np.float64([[0, 1, 1]]), eos=-1)
    assert_array_equal(found, generator.generate([9, 2], 3))


def test_one_loop_holds_the_weights_after_threads_and_a_new_batch_size(eager, monkeypatch):
    built, new = [], module.Specialization
    monkeypatch.setattr(module, "Specialization", lambda *x: (loop := new(*x), built.append(weakref.ref(loop)))[0])
    generator, wanted = cudaep.Generator(decoders.optimum(), device="cpu"), expected(decoders.optimum(), PROMPTS, 2)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(np.vstack(list(pool.map(lambda x: generator.generate(x, 2), PROMPTS))), wanted)
    for rows in (2, 1, 3):
        assert_array_equal(generator.generate(PROMPTS[:rows], 2), wanted[:rows])
    gc.collect()
    assert [x() is not None for x in built] == [False, True]


@pytest.mark.parametrize("model", [decoders.optimum(), decoders.without_mask()], ids=["together", "by length"])
def test_a_row_that_has_ended_repeats_its_end_token(model, eager):
    generator, wanted = cudaep.Generator(model, device="cpu"), expected(model, PROMPTS[:2], 6)
    eos = {wanted[0, 1], wanted[1, 3]}
    ends = np.isin(wanted, list(eos)).argmax(axis=1)
    wanted = np.take_along_axis(wanted, np.minimum(np.arange(ends.max() + 1), ends[:, None]), 1)
    assert ends[0] != ends[1]
    assert_array_equal(generator.generate(PROMPTS[:2], 6, eos=eos), wanted)
    assert_array_equal(list(generator.stream(PROMPTS[:2], 6, eos=eos)), wanted.T)
    assert generator.generate(PROMPTS, 0).shape == (4, 0) and not list(generator.stream(PROMPTS, 0))


def test_an_encoder_and_its_merged_decoder(eager):
    model, first = decoders.merged(), cudaep.InferenceSession(decoders.encoder(), "cpu", "eager")
    generator, wanted = cudaep.Generator(model, first, "cpu"), []
    for text in PROMPTS:
        (hidden,) = first.run(None, {"input_ids": [text], "attention_mask": [[1] * len(text)]})
        wanted += [
            python_loop(model, [0], 5, encoder_hidden_states=hidden, encoder_attention_mask=[[1] * len(text)])[0]
        ]
    assert_array_equal(generator.generate([[0]] * 4, 5, encoder_feeds=padded("right")), wanted)
    maskless = cudaep.Generator(model, edited(decoders.encoder(), (", int64[B,E] attention_mask", "")), "cpu")
    for each in (generator, maskless):
        assert_array_equal(each.generate([[0]] * 4, 5, encoder_feeds={"input_ids": PROMPTS}), wanted)
    assert_array_equal(generator.generate([[0]], 5, encoder_feeds={"input_ids": np.int32(PROMPTS[1])}), wanted[1:2])
    for feeds, problem in [
        (None, "expected encoder_feeds for 'input_ids', 'attention_mask'"),
        ({"ids": [[1]]}, "no input 'ids'"),
        ({"input_ids": [[1], [2]]}, "a row for each of 1 prompts"),
        ({"input_ids": [[99]]}, "^<ModelProto>: node 'Gather#0': index 99"),
    ]:
        with pytest.raises(cudaep.Error, match=problem):
            generator.generate([[0]], encoder_feeds=feeds)


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(2, None, None), (None, 3, None), (3, 12, 0.6)])
def test_samples_have_the_right_distribution(temperature, top_k, top_p, eager):
    model, count = decoders.optimum(), 4000
    chances = np.exp(python_loop(model, [7], 1)[1] / (temperature or 1))
    order = np.argsort(-chances)[:top_k]
    order = order[: np.searchsorted(np.cumsum(chances[order]) / chances[order].sum(), top_p or 1) + 1]
    chances = np.bincount(order, chances[order] / chances[order].sum(), decoders.VOCABULARY)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": 0}
    tokens = cudaep.Generator(model, device="cpu").generate(np.full((count, 1), 7), 1, **options)
    counts = np.bincount(tokens[:, 0], minlength=decoders.VOCABULARY)
    assert (abs(counts - count * chances) <= 4.5 * np.sqrt(count * chances)).all()


@pytest.mark.parametrize("file", ["generation_config.json", "genai_config.json"])
def test_settings_beside_the_model(file, tmp_path, eager):
    model = decoders.genai()
    wanted = expected(model, [[7]], 4)
    settings = {"eos_token_id": [int(wanted[0, 0])], "decoder": {"head_size": decoders.SIZE}}
    for past in model.graph.input[1:3] if "genai" in file else ():
        past.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    (tmp_path / file).write_text(json.dumps({"model": settings} if "genai" in file else settings))
    onnx.save(model, tmp_path / "model.onnx")
    generator = cudaep.Generator(tmp_path / "model.onnx", device="cpu")
    assert_array_equal(generator.generate([[7]], 4), wanted[:, :1])
    assert_array_equal(generator.generate([[7]], 4, eos=()), wanted)


def test_a_generator_can_be_pickled(eager):
    generator = cudaep.Generator(decoders.optimum(), device="cpu")
    wanted = generator.generate([7], 3)
    assert_array_equal(pickle.loads(pickle.dumps(generator)).generate([7], 3), wanted)


def test_only_the_last_logits_are_computed_where_that_is_safe():
    plain, shown = decoders.optimum(), decoders.optimum()
    shown.graph.output.add(name="product")
    for model, is_changed in [(plain, True), (shown, False), (decoders.without_mask(), False)]:
        keep_last_position(model, "logits")
        assert (model.graph.input[-1].name == LAST) == is_changed


def test_a_model_that_is_not_recognised():
    model = decoders.optimum()
    for name in ("token_type_ids", "past_state"):
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [1]))
    for models, problem in [
        ([model], "does not recognise the input 'token_type_ids', 'past_state'"),
        ([decoders.encoder()], "found the inputs 'input_ids', 'attention_mask' and the outputs 'last_hidden_state'"),
        ([decoders.merged()], "pass its encoder"),
        ([decoders.optimum(), decoders.encoder()], "takes no encoder"),
    ]:
        with pytest.raises(cudaep.Error, match=problem):
            cudaep.Generator(*models, device="cpu")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("input_ids", x) for x in ([], [[]], [[1.5]], [[-1]], "text", None, [[[1]]], [[1], 2])),
        *(("attention_mask", x) for x in ([[1]], [[1, 2]], [[0, 0]], [[1, 0.5]])),
        *(("max_new_tokens", x) for x in (-1, 1.5, None)),
        *(("temperature", x) for x in (-1, float("nan"), "hot")),
        ("eos", "</s>"),
        ("top_k", -1),
        ("top_p", 0),
        ("seed", -1),
        ("encoder_feeds", {}),
    ],
)
def test_a_bad_argument_is_named(generator_on, name, value):
    with pytest.raises(cudaep.Error, match=name):
        generator_on("cpu").stream(**{"input_ids": [[1, 2]], name: value})


def test_an_error_names_the_model_the_step_and_the_node(generator_on):
    with pytest.raises(cudaep.Error, match=r"^<ModelProto>: node 'Gather#0'[^;]*99[^;]*$"):
        generator_on("cpu").generate([[99]])
    with pytest.raises(cudaep.Error, match=r"^<ModelProto>: step 3: node 'Gather#1'[^;]*256[^;]*$") as caught:
        list(generator_on("cpu").stream([1] * 254))
    assert (caught.value.node, caught.value.loop, caught.value.trip) == ("Gather#1", None, 3)
