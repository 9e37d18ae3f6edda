"""Pins every public name and signature. What stands here cannot be taken back."""

import inspect
import pkgutil

import pytest

import cudaep
from tests.session.support import accumulator, parse, python

SUBPACKAGES = ["backend", "interop", "ort"]
ERRORS = ["DeviceError", "FeedError", "ModelError", "RunError", "StoppedError", "UnsupportedError"]
ANNOTATIONS = ["Counters", "Explanation", "FunctionSteps", "KernelDevice", "ModelMetadata", "NodeArg", "Profile"]
ANNOTATIONS += ["ProfileRow", "Progress", "Step", "Steps", "Tier"]
"""Types that users name, but never make."""
LAZY = {"FunctionSteps", "Generator", "JittedFunction", "jit"}
FEEDS = {"n": 2, "x": [0, 0, 0]}

EXPORTS = {
    "cudaep": {
        **dict.fromkeys(["Error", *ERRORS, *ANNOTATIONS]),
        "Generator": "(model, encoder=None, device='auto')",
        "InferenceSession": "(model, device='auto', tier='auto', *, launch='auto', stream=None, fallback=True, "
        "memory_limit=None, seed=None, providers=None)",
        "JittedFunction": "(function, device, tier)",
        "asnumpy": "(value)",
        "jit": "(function=None, device='auto', tier='auto')",
        "kernel": "(domain, op_type, *, outputs=(None,))",
    },
    "cudaep.backend": {
        "prepare": "(model, device='CPU', **options)",
        "run_model": "(model, inputs, device='CPU', **options)",
        "run_node": "(node, inputs, device='CPU', outputs_info=None, **options)",
        "supports_device": "(device)",
    },
    "cudaep.interop": {
        "ExternalMemory": "(device, handle_type, handle, size, *, offset=0, dedicated=False)",
        "ExternalSemaphore": "(device, handle_type, handle)",
        "GraphicsInteropConfig": "(graphics_api, *, command_queue=None, additional_options=<factory>, version=32)",
        "SyncStream": "(session)",
        "deinit": "(device)",
        "init": "(device, config)",
    },
    "cudaep.ort": {"register": "(options=None)"},
}


def parameters(function):
    """The signature without its annotations."""
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def public(names):
    # pytest adds names such as `@pytest_ar` to the modules of an installed package that has a plugin.
    return sorted(name for name in names if name.isidentifier() and not name.startswith("_"))


def members(owner, base=object):
    """Each public member that `base` lacks. A method comes with its parameters."""
    found = {name: inspect.getattr_static(owner, name) for name in public(set(dir(owner)) - set(dir(base)))}
    return [name + parameters(x) if inspect.isfunction(x) else name for name, x in found.items()]


@pytest.fixture
def session():
    return cudaep.InferenceSession(accumulator(), "cpu", "eager")


def test_the_public_modules():
    modules = [x.name for x in pkgutil.walk_packages(cudaep.__path__, "cudaep.") if "._" not in x.name]
    assert modules == [f"cudaep.{name}" for name in SUBPACKAGES]


def test_a_subpackage_needs_no_import_of_its_own():
    result = python("-c", "import cudaep; cudaep.interop.init, cudaep.backend.prepare, cudaep.ort.register")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", EXPORTS)
def test_what_a_module_exports(name):
    module = pkgutil.resolve_name(name)
    found = {x: getattr(module, x) for x in module.__all__}
    assert {x: EXPORTS[name].get(x, "") and parameters(value) for x, value in found.items()} == EXPORTS[name]
    defined = [x for x, value in vars(module).items() if inspect.getmodule(value) is module]
    assert set(public(vars(module) if hasattr(module, "__path__") else defined)) - {*SUBPACKAGES} == set(found) - LAZY


def test_an_error():
    assert cudaep.Error.__bases__ == (Exception,)
    assert members(cudaep.Error(), Exception) == ["loop", "node", "trip"]
    assert {getattr(cudaep, name).__bases__ for name in ERRORS} == {(cudaep.Error,)}


def test_a_session(session):
    limits = "seed=None, timeout=None, max_trips=None"
    assert members(session) == [
        "cancel(self)",
        "device",
        "explain(self, input_feed=None, *, source=False)",
        "get_inputs(self)",
        "get_modelmeta(self)",
        "get_outputs(self)",
        "get_overridable_initializers(self)",
        "get_providers(self)",
        "last_run",
        f"map(self, output_names, input_feed, over, *, {limits}, progress=False, check_finite=False)",
        f"plot(self, input_feed, watch=None, every=1, ax=None, *, {limits})",
        f"profile(self, input_feed, *, {limits})",
        f"run(self, output_names, input_feed, run_options=None, *, out=None, {limits}, progress=False, "
        "check_finite=False)",
        f"steps(self, input_feed, every=1, watch=None, *, {limits}, check_finite=False)",
    ]


def test_what_a_session_returns(session):
    assert members(session.get_inputs()[0]) == ["name", "shape", "type"]
    assert members(session.last_run) == ["bytes_to_device", "bytes_to_host", "host_syncs", "launches", "seed", "trips"]
    steps = session.steps(FEEDS)
    assert members(steps) == ["close(self)", "outputs"]
    assert members(next(steps)) == ["loop", "trip", "values"]
    profile = session.profile(FEEDS)
    assert members(profile) == ["rows", "save_trace(self, path)", "seconds"]
    assert members(profile.rows[0]) == ["calls", "kind", "loop", "nodes", "seconds", "source_lines"]
    assert isinstance(session.explain(), str)
    assert members(session.explain(), str) == []


def test_a_jitted_function():
    jitted, limits = cudaep.jit(lambda x: x, "cpu"), "timeout=None, max_trips=None, progress=False"
    plain = [f"{x}(self, /, *arguments, **keywords)" for x in ("check_finite", "explain", "onnx", "profile", "session")]
    options = {
        "map": f"over, {limits}, check_finite=False",
        "plot": "watch=None, every=1, ax=None, timeout=None, max_trips=None",
        "run": limits,
        "steps": "every=1, watch=None, timeout=None, max_trips=None, check_finite=False",
    }
    assert members(jitted) == sorted(
        [*plain, *(f"{x}(self, /, *arguments, {y}, **keywords)" for x, y in options.items())]
    )
    assert members(jitted.steps(1)) == ["close(self)", "result"]


def test_a_generator():
    options = (
        "(self, input_ids, max_new_tokens=32, *, eos=None, attention_mask=None, encoder_feeds=None, temperature=None, "
        "top_k=None, top_p=None, seed=None)"
    )
    assert members(cudaep.Generator) == ["device", f"generate{options}", "last_run", f"stream{options}"]


def test_what_the_backend_prepares():
    assert members(cudaep.backend.prepare(accumulator())) == ["run(self, inputs, **kwargs)"]


def test_the_device_that_a_kernel_gets():
    seen = []

    @cudaep.kernel("test.names", "Look")
    def look(device, x):
        seen.extend(members(device))
        return x

    model = parse("(float[1] x) => (y) { y = test.names.Look(x) }")
    model.opset_import.add(domain="test.names", version=1)
    cudaep.InferenceSession(model, "cpu").run(None, {"x": [0]})
    assert seen == ["empty(self, shape, dtype)", "launch(self, source, name, threads, *arguments)", "name", "xp"]


def test_the_objects_of_interop():
    interop = cudaep.interop
    config = interop.GraphicsInteropConfig("vulkan")
    assert members(config) == ["additional_options", "command_queue", "graphics_api", "version"]
    assert members(interop.ExternalMemory) == ["array(self, shape, dtype, offset=0)", "close(self)"]
    assert members(interop.ExternalSemaphore) == ["close(self)"]
    assert members(interop.SyncStream) == [
        "close(self)",
        "config",
        "signal(self, semaphore, value)",
        "synchronize(self)",
        "wait(self, semaphore, value)",
    ]
