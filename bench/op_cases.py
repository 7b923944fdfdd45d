"""The ops that `bench/run ops` times: our program, the peers' forms, and a check of the result."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.random import threefry2x32_p
from numpy.typing import NDArray

import torch_ops

SIDE = int(os.environ.get("QUANT_PEFT_BENCH_SIDE", "4096"))
KEY = np.array([0, 42], np.uint32)

Array = NDArray[Any]
Check = Callable[[Sequence[Array], Sequence[Array]], None]


@dataclass
class Case:
    name: str
    text: str
    """A function in which ROWS, SIDE and COUNT stand for extents."""
    make_inputs: Callable[[int], list[Array]]
    """For a size that is so many times the usual one."""
    check: Check
    jax: dict[str, Callable[..., Any]]
    torch: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Each takes the inputs, and returns the call to time."""
    named_peer: tuple[str, float] | None = None
    is_memory_bound: bool = False

    def write(self, growth: int) -> str:
        text = self.text.replace("ROWS", str(growth * SIDE)).replace("SIDE", str(SIDE))
        return text.replace("COUNT", str(growth * SIDE * SIDE))


def write(arguments: Sequence[str], results: Sequence[str], body: str) -> str:
    """`body` takes %a0, %a1, ... and defines %r0, %r1, ..."""
    listed = ", ".join(f"%a{i}: {spelled}" for i, spelled in enumerate(arguments))
    names, types = ", ".join(f"%r{i}" for i in range(len(results))), ", ".join(results)
    return f"func.func @main({listed}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}"


def matrix(element: str) -> str:
    return f"tensor<ROWSxSIDEx{element}>"


def draw_floats(growth: int, dtype: Any = np.float32, seed: int = 0) -> Array:
    values = np.random.default_rng(seed).standard_normal((growth * SIDE, SIDE), np.float32)
    return values.astype(dtype, copy=False)


def equals(reference: Callable[..., Any], tolerance: float = 0) -> Check:
    """JAX references run eagerly, since jit fuses roundings away."""

    def check(inputs: Sequence[Array], results: Sequence[Array]) -> None:
        expected = jax.tree.leaves(reference(*inputs))
        for got, wanted in zip(results, map(np.asarray, expected), strict=False):
            wanted = wanted.astype(got.dtype).reshape(got.shape)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance / 100)

    return check


def divide(values: Any, divisor: Any) -> Any:
    """Even an eager `/` multiplies by the reciprocal of a divisor that it has to broadcast."""
    return values / jnp.broadcast_to(divisor, values.shape)


def find_codes(w: Any, top: int, axis: int) -> tuple[Any, Any]:
    scale = top * (1 / jnp.abs(w).max(axis, keepdims=True))
    return jnp.clip(jnp.round(w * scale), -top - 1, top), scale


def fake_integer(w: Any, top: int, shape: tuple[int, ...]) -> Any:
    """Groups run along axis 1 of `shape`."""
    codes, scale = find_codes(w.reshape(shape), top, 1)
    return divide(codes, scale).reshape(w.shape)


def quantize_int4(w: Any) -> tuple[Any, Any]:
    codes, scale = find_codes(w, 7, 0)
    return codes.astype(jnp.int8), scale


def find_q4_0(blocks: Any) -> tuple[Any, Any]:
    """Blocks run along axis 1."""
    step = jnp.take_along_axis(blocks, jnp.abs(blocks).argmax(1, keepdims=True), 1) / -8
    codes = jnp.trunc(blocks * jnp.where(step == 0, 0, 1 / step) + 8.5)
    return jnp.clip(codes, 0, 15), step.astype(jnp.float16)


def fake_q4_0(w: Any, shape: tuple[int, ...]) -> Any:
    codes, step = find_q4_0(jnp.reshape(w, shape))
    return (step.astype(jnp.float32) * (codes - 8)).reshape(w.shape)


def fake_sfp8(w: Any) -> Any:
    scale = 1.875 / jnp.maximum(jnp.abs(w).max(0, keepdims=True), 1e-6)
    size = jnp.abs(w * scale)
    power = (jnp.maximum(size, 1e-6).view(jnp.int32) & 0x7F800000).view(jnp.float32)
    step = power * jnp.where(power >= 2**-7, 0.125, 0.25)
    tiny = jnp.where(size < 15 * 2**-27, 0, 5 * 2**-25)
    rounded = jnp.where(size < 5 * 2**-25, tiny, jnp.round(size / step) * step)
    return divide(jnp.sign(w) * rounded, scale)


def pack_q4_0(w: Any) -> Any:
    codes, step = find_q4_0(w.reshape(-1, 32))
    codes = codes.astype(jnp.uint8)
    return jnp.concatenate([step.view(jnp.uint8), codes[:, :16] | codes[:, 16:] << 4], 1)


def unpack_q4_0(blocks: Any) -> Any:
    pairs = blocks[..., 2:].view(jnp.uint8)
    codes = jnp.concatenate([pairs & 15, pairs >> 4], -1).astype(jnp.float32) - 8
    return codes * blocks[..., :2].view(jnp.float16).astype(jnp.float32)


def pack_with_gguf(w: Array) -> Array:
    return gguf.quantize(w, gguf.GGMLQuantizationType.Q4_0)


def list_quantization_cases() -> Iterator[Case]:
    floats = matrix("f32")

    def fake(name: str, syntax: str, in_jax: Callable[..., Any], in_torch: Any) -> Case:
        text = write([floats], [floats], f"%r0 = quant_peft.simulate_quant {syntax} : {floats}")
        peers = {"JAX": in_jax}, {"PyTorch": in_torch}
        return Case(name, text, lambda n: [draw_floats(n)], equals(in_jax), *peers, None, True)

    shape: tuple[int, ...]
    for name, syntax, top, shape in (
        ("fake-int4", "int4 %a0", 7, (1, -1, SIDE)),
        ("fake-int8-rows", "int8 %a0 along [1]", 127, (-1, SIDE)),
        ("fake-int4-group", "<int4:group=128> %a0 along [0]", 7, (-1, 128, SIDE)),
    ):
        forms = [partial(f, top=top, shape=shape) for f in (fake_integer, torch_ops.fake_integer)]
        yield fake(name, syntax, *forms)
    for method, shape in ("q4_0", (-1, 32)), ("q4_0_transpose", (-1, 32, SIDE)):
        forms = [partial(f, shape=shape) for f in (fake_q4_0, torch_ops.fake_q4_0)]
        yield fake(f"fake-{method.replace('_t', '-t')}", f"{method} %a0", *forms)
    yield fake("fake-sfp8", "sfp8 %a0", fake_sfp8, torch_ops.fake_sfp8)

    results = [matrix("i4"), "tensor<1xSIDExf32>"]
    body = f"""%r0, %r1 = quant_peft.quantize <int4> %a0 along [0]
      : ({floats}) -> ({results[0]}, {results[1]})"""
    yield Case(
        "quantize-int4",
        write([floats], results, body),
        lambda n: [draw_floats(n)],
        equals(quantize_int4),
        {"JAX": quantize_int4},
        {"PyTorch": torch_ops.quantize_int4},
    )

    per_row = SIDE // 32
    parts, blocks = f"({matrix('i4')}, tensor<ROWSx{per_row}xf16>)", f"tensor<ROWSx{per_row}x18xi8>"
    body = f"""%q, %s = quant_peft.quantize <q4_0> %a0 along [1] : ({floats}) -> {parts}
      %r0 = quant_peft.pack_q4_0 %q, %s : {parts} -> {blocks}"""
    yield Case(
        "pack-q4_0",
        write([floats], [blocks], body),
        lambda n: [draw_floats(n)],
        equals(pack_with_gguf),
        {"JAX": pack_q4_0},
        {"PyTorch": torch_ops.pack_q4_0},
    )
    body = f"""%q, %s = quant_peft.unpack_q4_0 %a0 : ({blocks}) -> {parts}
      %r0 = quant_peft.dequantize <q4_0> %q, %s along [1] : {parts} -> {floats}"""
    yield Case(
        "unpack-q4_0",
        write([blocks], [floats], body),
        lambda n: [
            np.tile(pack_with_gguf(draw_floats(1)).view(np.int8), (n, 1)).reshape(-1, per_row, 18)
        ],
        equals(lambda data: gguf.dequantize(data.view(np.uint8), gguf.GGMLQuantizationType.Q4_0)),
        {"JAX": unpack_q4_0},
        {"PyTorch": torch_ops.unpack_q4_0},
    )


def make_affine_cases(element: str, dtype: Any) -> Iterator[Case]:
    scale, offset = dtype(12.7), dtype(-3.3)

    def text(op: str, source: str, target: str) -> str:
        body = f"""%s = arith.constant 12.7 : {element}
          %o = arith.constant -3.3 : {element}
          %r0 = quant_peft.{op} %a0 scale %s offset %o
            : ({source}, {element}, {element}) -> {target}"""
        return write([source], [target], body)

    def quantize(x: Any) -> Any:
        return jnp.clip(jnp.round(x * scale + offset), -128, 127).astype(jnp.int8)

    def dequantize(q: Any) -> Any:
        return (q.astype(dtype) - offset) / scale

    yield Case(
        f"affine-{element}",
        text("affine_quantize", matrix(element), matrix("i8")),
        lambda n: [draw_floats(n, dtype)],
        equals(quantize),
        {"JAX": quantize},
        {"PyTorch": partial(torch_ops.affine, scale=float(scale), offset=float(offset))},
        is_memory_bound=True,
    )
    yield Case(
        f"affine-inverse-{element}",
        text("affine_dequantize", matrix("i8"), matrix(element)),
        lambda n: [np.random.default_rng(0).integers(-128, 128, (n * SIDE, SIDE), np.int8)],
        equals(dequantize),
        {"JAX": dequantize},
        {"PyTorch": partial(torch_ops.affine_inverse, scale=np.array(scale), offset=float(offset))},
        is_memory_bound=True,
    )


def make_scatter_case(name: str, kind: str, axis: int, extents: str) -> Case:
    """A larger case has more lines, where it has more than one."""

    def make_inputs(growth: int) -> list[Array]:
        shape = {"COUNT": (-1,), "SIDExROWS": (SIDE, -1), "ROWSxSIDE": (-1, SIDE)}[extents]
        data, updates = (draw_floats(growth, seed=seed).reshape(shape) for seed in (0, 1))
        return [data, np.random.default_rng(2).integers(data.shape[axis], size=data.shape), updates]

    def in_jax(data: Any, indices: Any, updates: Any) -> Any:
        place = list(jnp.indices(indices.shape, sparse=True))
        place[axis] = indices
        view = data.at[tuple(place)]
        return (view.set if kind == "replace" else view.add)(updates, mode="promise_in_bounds")

    in_torch = partial(torch_ops.scatter, axis=axis, add=kind == "add")
    floats, ids = f"tensor<{extents}xf32>", f"tensor<{extents}xi64>"
    body = f"""%r0 = quant_peft.scatter {kind} %a2 into %a0 at %a1 axis {axis}
      : {floats}, {floats}, {ids}"""
    check = equals(lambda *inputs: in_torch(*map(torch.from_numpy, inputs))())
    text = write([floats, ids, floats], [floats], body)
    return Case(name, text, make_inputs, check, {"JAX": in_jax}, {"PyTorch": in_torch})


def draw(sampler: Callable[..., Any], words: Any, impl: str = "threefry2x32") -> Any:
    return sampler(jax.random.wrap_key_data(words, impl=impl), shape=(SIDE, SIDE))


def draw_tiles(words: Any) -> Any:
    numbers = jnp.arange(SIDE * SIDE // 1024)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.wrap_key_data(words), numbers)
    tiles = jax.vmap(partial(jax.random.uniform, shape=(8, 128)))(keys)
    return tiles.reshape(SIDE // 8, SIDE // 128, 8, 128).swapaxes(1, 2).reshape(SIDE, SIDE)


def dropout(x: Any, words: Any) -> Any:
    return jnp.where(draw(partial(jax.random.bernoulli, p=0.9), words), divide(x, 0.9), 0)


def key_type(generator: str = "threefry") -> str:
    return f"tensor<!quant_peft.key<{generator}>>"


def list_random_cases() -> Iterator[Case]:
    def sample(name: str, syntax: str, element: str, in_jax: Any, in_torch: Any) -> Case:
        key = key_type("philox" if name.startswith("philox") else "threefry")
        body = (
            f"%p = arith.constant 0.9 : f32\n%r0 = quant_peft.{syntax} : {key} -> {matrix(element)}"
        )
        return Case(
            name,
            write([key], [matrix(element)], body),
            lambda _: [KEY],
            equals(in_jax, 1e-5 if "normal" in name else 0),
            {"JAX": in_jax},
            {"PyTorch": in_torch},
            ("JAX", 5.0) if name == "threefry-uniform" else None,
        )

    uniform, coin = partial(draw, jax.random.uniform), partial(jax.random.bernoulli, p=0.9)
    philox, tiling = partial(uniform, impl="philox4x32"), "block [256, 512] tile [8, 128]"
    in_torch = partial(torch_ops.fill, shape=(SIDE, SIDE))
    floats = partial(in_torch, dtype=torch.float32, fill=torch.Tensor.uniform_)
    words = partial(in_torch, dtype=torch.int32, fill=torch.Tensor.random_)
    normals = partial(in_torch, dtype=torch.float32, fill=torch.Tensor.normal_)
    coins = partial(in_torch, dtype=torch.bool, fill=lambda out: out.bernoulli_(0.9))
    yield sample("threefry-uniform", "uniform %a0", "f32", uniform, floats)
    yield sample("threefry-bits", "bits %a0", "i32", partial(draw, jax.random.bits), words)
    yield sample("threefry-bernoulli", "bernoulli %a0 (%p : f32)", "i1", partial(draw, coin), coins)
    yield sample("threefry-normal", "normal %a0", "f32", partial(draw, jax.random.normal), normals)
    yield sample("philox-uniform", "uniform %a0", "f32", philox, floats)
    syntax = f"sample_block uniform %a0 total [ROWS, SIDE] {tiling}"
    yield sample("sample-block", syntax, "f32", draw_tiles, floats)

    many = "tensor<COUNTx!quant_peft.key<threefry>>"

    def split(words: Any) -> Any:
        return jax.random.key_data(jax.random.split(jax.random.wrap_key_data(words), SIDE * SIDE))

    text = write([key_type()], [many], f"%r0 = quant_peft.split %a0 : {key_type()} -> {many}")
    yield Case("threefry-split", text, lambda _: [KEY], equals(split), {"JAX": split})

    def encrypt(words: Any, counters: Any) -> Any:
        return jnp.stack(
            threefry2x32_p.bind(*words.view(np.uint32), *counters.view(np.uint32).T), 1
        )

    pair, pairs = "tensor<2xi32>", "tensor<COUNTx2xi32>"
    yield Case(
        "threefry-block",
        write([pair, pairs], [pairs], f"%r0 = quant_peft.threefry2x32 %a0, %a1 : {pair}, {pairs}"),
        lambda n: [
            KEY.view(np.int32),
            np.arange(2 * n * SIDE * SIDE, dtype=np.int32).reshape(-1, 2),
        ],
        equals(encrypt),
        {"JAX": encrypt},
    )

    x = matrix("f32")
    yield Case(
        "dropout",
        write(
            [x, key_type()], [x], f"%r0 = quant_peft.dropout %a0, %a1 rate 0.1 : {x}, {key_type()}"
        ),
        lambda n: [draw_floats(n), KEY],
        equals(dropout),
        {"JAX": dropout},
        {"PyTorch": torch_ops.dropout},
    )


def list_pruning_cases() -> Iterator[Case]:
    x = matrix("f32")
    body = f"%r0, %r1 = quant_peft.prune magnitude %a0 ratio 0.9 : {x}"
    yield Case(
        "magnitude-prune",
        write([x], [x, "tensor<f32>"], body),
        lambda n: [draw_floats(n)],
        equals(lambda data: torch_ops.prune_by_quantile(torch.from_numpy(data))()),
        {"JAX": lambda data: data * (abs(data) > jnp.quantile(abs(data), 0.9))},
        {
            "PyTorch quantile": torch_ops.prune_by_quantile,
            "PyTorch kthvalue": torch_ops.prune_by_kth,
        },
        ("PyTorch quantile", 30.0),
    )

    def prune_at_random(data: Any, words: Any) -> Any:
        return data * (draw(jax.random.uniform, words) > 0.9)

    body = f"%r0 = quant_peft.prune random %a0 ratio 0.9 with %a1 : {x}, {key_type()}"
    yield Case(
        "random-prune",
        write([x, key_type()], [x], body),
        lambda n: [draw_floats(n), KEY],
        equals(prune_at_random),
        {"JAX": prune_at_random},
        {"PyTorch": torch_ops.prune_at_random},
    )


def list_cases() -> Iterator[Case]:
    yield from list_quantization_cases()
    yield from make_affine_cases("f16", np.float16)
    yield from make_affine_cases("f32", np.float32)
    yield make_scatter_case("scatter-axis0", "replace", 0, "SIDExROWS")
    yield make_scatter_case("scatter-axis1", "replace", 1, "ROWSxSIDE")
    yield make_scatter_case("scatter-add-axis1", "add", 1, "ROWSxSIDE")
    yield make_scatter_case("scatter-add-flat", "add", 0, "COUNT")
    yield from list_random_cases()
    yield from list_pruning_cases()
