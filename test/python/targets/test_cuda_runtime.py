"""The CUDA runtime, on the emulated driver."""

import ctypes
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import quant_peft
from helpers.environment import EMULATOR, ROOT, run_tool
from helpers.handwritten import F32, main, tensor
from helpers.reference import assert_close
from quant_peft.runtime import capi

X = np.random.default_rng(0).standard_normal((4, 64), F32)
FAILURE = "QUANT_PEFT_EMULATED_FAILURE"
STREAM_CALLS = {"cuEventRecord", "cuEventSynchronize", "cuStreamWaitEvent", "cuStreamIsCapturing"}
CALLS = re.findall(r"CALL\(\w+, (cu\w+)", (ROOT / "runtime/Cuda/Driver.h").read_text())


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setenv("QUANT_PEFT_CUDA_DRIVER", str(EMULATOR))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model for Hopper with weights, a copy and a donated input, and its inputs."""
    folder = tmp_path_factory.mktemp("cuda")
    dense = np.eye(16, dtype=np.float32)
    text = quant_peft.export(
        lambda w, dense, x, state: (state + x * w, x, x.reshape(-1, 16) @ dense),
        X,
        dense,
        X,
        X,
        donate="state",
    )
    (folder / "m.mlir").write_text(text)
    quant_peft.save_weights({"w": X, "dense": dense}, folder / "w")
    quant_peft.save_weights({"x": X, "state": X}, folder / "in")
    flags = ["--target=cuda", "--gpu=sm_90a", "--quantize=int4"]
    quant_peft.compile_files(folder / "m.mlir", folder / "m.qpf", weights=folder / "w", flags=flags)
    return folder


def run(folder, output):
    """Only a call that repeats becomes a graph."""
    flags = ["--benchmark"] * (
        "Graph" in (failure := os.environ.get(FAILURE, "")) or "Capture" in failure
    )
    return run_tool("run", folder / "m.qpf", "--inputs", folder / "in", *flags or ["-o", output])


class Stream:
    """On the emulator, it does nothing until something waits for it."""

    def __init__(self):
        self.driver, self.handle = ctypes.CDLL(EMULATOR), ctypes.c_void_p()
        self.ask("cuStreamCreate", ctypes.byref(self.handle), 1)

    def ask(self, name, *arguments):
        self.driver.cuCtxPushCurrent_v2(None)
        assert getattr(self.driver, name)(*arguments) == 0
        self.driver.cuCtxPopCurrent_v2(None)

    def enqueue(self, call):
        native = call._model._context, call._native, call._inputs, call._results
        if capi.library().qpf_call_on_stream(*native, self.handle):
            raise capi.last_error()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CUDA_DRIVER", "absent.so", "there is no CUDA driver .*absent.so.*install an NVIDIA"),
        ("CUDA_DRIVER", "libm.so.6", "'libm.so.6' lacks cu.*install an NVIDIA driver"),
        ("EMULATED_FAILURE", "cuInit=100", "cuInit failed.*whether nvidia-smi lists a GPU"),
        ("EMULATED_CHIP", "75", "is sm_75, older than sm_80; .*--target cpu"),
        ("EMULATED_CHIP", "89", "is for sm_90a, but .* is sm_89; compile with --gpu sm_89"),
        ("EMULATED_CHIP", "121", "is sm_121; compile with --gpu sm_120"),
        ("EMULATED_MEMORY", "1000", "2112 bytes are needed for the weights, and 1000 of 1000"),
        ("EMULATED_MEMORY", "8000", "needed for inputs and results.*use smaller inputs"),
        ("EMULATED_FAILURE", "cuLaunchKernelEx=701", "refused the kernel 'elements_0_0'"),
        ("EMULATED_FAILURE", "cuGraphLaunch=719", "LAUNCH_FAILED.*compute-sanitizer"),
    ],
)
def test_errors_say_what_to_do(folder, tmp_path, monkeypatch, variable, value, message):
    monkeypatch.setenv(f"QUANT_PEFT_{variable}", value)
    done = run(folder, tmp_path / "out")
    assert done.returncode == 1 and re.search(message, done.stderr), done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "call", sorted(set(CALLS) - STREAM_CALLS - {"cuGetErrorName", "cuMemGetInfo_v2"})
)
def test_no_failure_of_the_driver_goes_unreported(folder, tmp_path, monkeypatch, call):
    monkeypatch.setenv("QUANT_PEFT_EMULATED_FAILURE", f"{call}=999")
    done = run(folder, tmp_path / "out")
    level = "warning" if re.search("Destroy|Free|Unload", call) else "error"
    assert re.search(f"{level}: .*{call} failed", done.stderr), done.stderr
    assert done.returncode == (level == "error")


def test_listing_needs_no_driver(folder, monkeypatch):
    monkeypatch.setenv("QUANT_PEFT_CUDA_DRIVER", "absent.so")
    assert "in place of state" in run_tool("run", folder / "m.qpf", "--list").stdout


def test_the_emulator_says_what_it_is(folder):
    done = run_tool("run", folder / "m.qpf", "--inputs", folder / "in", "--benchmark")
    assert "emulating" in done.stderr and "ms per call" in done.stdout


def test_a_call_on_the_device_only_replays_its_graph(folder, monkeypatch, capfd):
    call = quant_peft.load(folder / "m.qpf")["main"].bind_on_device(x=X, state=X)
    call(), call()
    monkeypatch.setenv("QUANT_PEFT_EMULATED_TRACE", "1")
    capfd.readouterr()
    call()
    calls = set(re.findall(r"cu\w+", capfd.readouterr().err))
    assert {name for name in calls if not re.search("Ctx|Pointer", name)} == {
        "cuGraphLaunch",
        "cuStreamSynchronize",
    }
    np.testing.assert_array_equal(call.inputs["state"], X + X * X + X * X + X * X)


def test_the_hosts_tensors_cost_one_copy_each_way_and_one_wait(folder, monkeypatch, capfd):
    call = quant_peft.load(folder / "m.qpf")["main"].bind(x=X, state=X.copy())
    monkeypatch.setenv("QUANT_PEFT_EMULATED_TRACE", "1")
    capfd.readouterr()
    results = call()
    calls = re.findall(r"cuMemcpy|cuStreamSynchronize|cuMemAllocHost", capfd.readouterr().err)
    assert calls == ["cuMemAllocHost", "cuMemcpy", "cuMemcpy", "cuStreamSynchronize"]
    np.testing.assert_array_equal(results["0"], X + X * X)
    np.testing.assert_array_equal(results["1"], X)


def test_calls_on_streams_keep_their_order_without_waiting(folder, monkeypatch, capfd):
    call = quant_peft.load(folder / "m.qpf")["main"].bind_on_device(x=X, state=X)
    streams = Stream(), Stream()
    monkeypatch.setenv("QUANT_PEFT_EMULATED_TRACE", "1")
    capfd.readouterr()
    for stream in *streams, streams[0]:
        stream.enqueue(call)
    assert not re.search("runs|Synchronize", capfd.readouterr().err)
    np.testing.assert_array_equal(call.inputs["state"], X + X * X + X * X + X * X)


@pytest.mark.parametrize("name", sorted(STREAM_CALLS))
def test_no_failure_on_a_stream_goes_unreported(folder, monkeypatch, name):
    call = quant_peft.load(folder / "m.qpf")["main"].bind_on_device(x=X, state=X)
    stream = Stream()
    with monkeypatch.context() as patch, pytest.raises(quant_peft.Error, match=f"{name} failed"):
        patch.setenv(FAILURE, f"{name}=999")
        stream.enqueue(call), stream.enqueue(call), call.inputs["state"].read()


def test_a_caller_may_capture_what_needs_no_wait(folder):
    function, stream = quant_peft.load(folder / "m.qpf")["main"], Stream()
    call, graph = function.bind_on_device(x=X, state=X), ctypes.c_void_p()
    call()
    stream.ask("cuStreamBeginCapture_v2", stream.handle, 0)
    stream.enqueue(call)
    stream.ask("cuStreamEndCapture", stream.handle, ctypes.byref(graph))
    for _ in range(2):
        stream.ask("cuGraphLaunch", graph, None)
    np.testing.assert_array_equal(call.inputs["state"], X + X * X + X * X + X * X)
    stream.ask("cuStreamBeginCapture_v2", stream.handle, 0)
    with pytest.raises(quant_peft.Error, match="outside the capture"):
        stream.enqueue(function.bind(x=X, state=X.copy()))


@pytest.mark.parametrize(
    ("element", "dtype", "message"),
    [("i8", np.int8, "once before the capture"), ("i4", np.int8, "outside the capture")],
)
def test_a_capture_neither_allocates_nor_waits(build, element, dtype, message):
    x, y = tensor((64, 64), element), tensor((64, 64), F32)
    body = f"""%f = arith.sitofp %x : {x} to {y}
        %g = quant_peft.dense %f, %f : ({y}, {y}) -> {y}
        %r0 = quant_peft.dense %g, %f : ({y}, {y}) -> {y}"""
    function, stream = build(main({"x": x}, [y], body), chip="sm_80")["main"], Stream()
    call = function.bind_on_device(x=np.ones((64, 64), dtype))
    stream.ask("cuStreamBeginCapture_v2", stream.handle, 0)
    with pytest.raises(quant_peft.Error, match=message):
        stream.enqueue(call)


def test_captured_weights_keep_their_place(build):
    x = tensor(X.shape, F32)
    body = f'%w = quant_peft.weight "w" : {x}\n%r0 = arith.mulf %x, %w : {x}'
    model = build(main({"x": x}, [x], body), chip="sm_80", flags=["--external-weights"])
    first, second = (model["pack_weights"].bind_on_device(w=X)() for _ in range(2))
    model.bind_weights(first)
    call, stream = model["main"].bind_on_device(x=X), Stream()
    stream.ask("cuStreamBeginCapture_v2", stream.handle, 0)
    stream.enqueue(call)
    model.bind_weights(first)
    with pytest.raises(quant_peft.Error, match="has the address of the present weights"):
        model.bind_weights(second)


def test_pinned_inputs_are_read_in_the_order_of_the_stream(folder):
    model, stream, address = quant_peft.load(folder / "m.qpf"), Stream(), ctypes.c_void_p()
    size, source = ctypes.c_size_t(X.nbytes), model.upload(X)
    stream.ask("cuMemAllocHost_v2", ctypes.byref(address), size)
    pinned = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), X.shape)
    pinned[:] = 0
    call = model["main"].bind(x=pinned, state=X.copy())
    stream.ask("cuMemcpyAsync", address, ctypes.c_void_p(source.address), size, stream.handle)
    stream.enqueue(call)
    np.testing.assert_array_equal(call.inputs["state"], X + X * X)


def test_a_tensor_on_another_device_is_refused(folder, build, monkeypatch):
    model = quant_peft.load(folder / "m.qpf")
    monkeypatch.setenv("QUANT_PEFT_EMULATED_OWNER", "1")
    with pytest.raises(quant_peft.Error, match=r"'x' is on GPU 1, .* on GPU 0; move it there"):
        model(x=model.upload(X), state=X.copy())
    with pytest.raises(quant_peft.Error, match="move them to the host, or compile with --target"):
        Stream().enqueue(build(quant_peft.export(lambda x: -x, X), chip="")["main"].bind(x=X))


@pytest.mark.parametrize("chip", ["", "sm_80"])
def test_device_arrays(build, chip):
    model = build(quant_peft.export(lambda state, x: state + x, X, X, donate="state"), chip=chip)
    assert model.target == ("cuda" if chip else "cpu")
    state = model.upload(X)
    assert model(state=state, x=X) is state
    state.write(state.read() * 2)
    np.testing.assert_array_equal(model(state=X.copy(), x=state), X * 5)
    with pytest.raises(quant_peft.Error, match="cannot write float64"):
        state.write(X.astype(float))
    with pytest.raises(quant_peft.Error, match="there is no array"):
        quant_peft.DeviceArray(model, (-1,), F32)
    with pytest.raises(quant_peft.Error, match=f"{1 << 60} bytes"):
        quant_peft.DeviceArray(model, (1 << 60,), np.uint8)


def test_a_cpu_refuses_an_array_on_a_gpu(build):
    text = quant_peft.export(lambda x: -x, X)
    with pytest.raises(quant_peft.Error, match="cannot use an array on a GPU"):
        build(text, chip="")(x=build(text, chip="sm_80").upload(X))


def test_contexts_on_several_threads(folder):
    def work(factor):
        return quant_peft.load(folder / "m.qpf")(x=X * factor, state=X.copy())["0"]

    with ThreadPoolExecutor(4) as pool:
        for factor, result in enumerate(pool.map(work, range(12))):
            np.testing.assert_array_equal(result, X + X * factor * X)


def test_a_failed_check_is_the_cpus_error(build, tmp_path):
    floats, ids = tensor([40], F32), tensor([70], np.int32)
    types = f"{tensor([70], F32)}, {floats}, {ids}"
    body = f"""%a = quant_peft.scatter add %u into %d at %i axis 0 : {types} loc("m":1:1)
        %r0 = quant_peft.scatter add %u into %a at %j axis 0 : {types} loc("m":2:1)"""
    text = main({"d": floats, "i": ids, "j": ids, "u": tensor([70], F32)}, [floats], body)
    good, bad = np.arange(70, dtype=np.int32) % 40, np.arange(70, dtype=np.int32) << 20
    values = {"d": np.zeros(40, F32), "u": np.ones(70, F32)}
    cpu, gpu = build(text, chip=""), build(text, chip="sm_90a")
    for i, j, line in (bad, good, 1), (good, bad, 2), (bad, bad, 1):
        messages = []
        for model in cpu, gpu:
            with pytest.raises(quant_peft.Error, match=f"at m:{line} needs indices in") as error:
                model(values, i=i, j=j)
            messages.append(str(error.value))
        assert messages[0] == messages[1]
        np.testing.assert_array_equal(gpu(values, i=good, j=good), 2 * np.bincount(good))


def test_without_a_toolkit_there_is_only_ptx(build, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    model = build(quant_peft.export(lambda x: jnp.exp(x), X), chip="sm_80")
    assert b"qpf.cubin" not in model.path.read_bytes()
    assert_close(model(x=X), np.exp(X))
    with pytest.raises(quant_peft.CompileError, match=r"calls sinf, .* needs libdevice; install"):
        build(quant_peft.export(lambda x: jnp.sin(x), X), chip="sm_80")


@pytest.mark.parametrize(
    ("file", "message"),
    [("bin/ptxas", "ptxas' failed; .*too old"), ("nvvm/libdevice/libdevice.10.bc", "cannot link")],
)
def test_a_broken_toolkit_is_reported(build, tmp_path, monkeypatch, file, message):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("#!/bin/sh\necho too old\nexit 1\n")
    (tmp_path / file).chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(quant_peft.CompileError, match=message):
        build(quant_peft.export(jnp.negative if "ptxas" in file else jnp.sin, X), chip="sm_80")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target=cuda --gpu=sm_70", "unknown GPU 'sm_70'"),
        ("--target=cuda --cpu=x86-64", "--cpu needs --target cpu"),
        ("--gpu=sm_80", "needs --target cuda"),
        ("--activations=bf16", "needs --target cuda"),
        ("--target=cuda --activations=f16 --plain", "--plain do not use"),
    ],
)
def test_flags_that_do_not_fit(folder, tmp_path, flags, message):
    done = run_tool("compile", folder / "m.mlir", *flags.split(), "-o", tmp_path / "out")
    assert done.returncode == 1 and message in done.stderr, done.stderr


def test_our_declarations_match_nvidias():
    include = Path(os.environ["CUDA_HOME"]) / "include"
    source = ROOT / "test/emulator/CheckDeclarations.cpp"
    command = [
        "g++",
        "-std=c++20",
        "-fsyntax-only",
        f"-I{ROOT / 'include'}",
        f"-I{include}",
        source,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
