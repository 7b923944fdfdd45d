"""One step of decoding a Llama of 1.2B parameters: int4 against JAX and PyTorch in bf16.

The cache is nearly full, so reading only its live part gains us nothing here.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import quant_peft
from gpu.bundle import Bundle, Job, require_close
from gpu.layers import GROUP
from quant_peft.tensors.files import write_hollow
from timing import Row

NAME, TARGET, RATE_TARGET, EPSILON, TOKEN = "1b-decode", 1.5, 0.55, 1e-5, 7


@dataclass(frozen=True)
class Llama:
    layers: int = 16
    width: int = 2048
    inner: int = 8192
    groups: int = 8
    head: int = 64
    vocabulary: int = 128_256
    context: int = 512

    def list_weights(self) -> dict[str, tuple[int, ...]]:
        """A name's first part is its kind."""
        width, keys = self.width, self.groups * self.head
        kinds = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width)}
        kinds |= {
            "gate": (self.inner, width),
            "up": (self.inner, width),
            "down": (width, self.inner),
        }
        shapes: dict[str, tuple[int, ...]] = {"table": (self.vocabulary, width), "norm": (width,)}
        for layer in range(self.layers):
            shapes |= {f"{kind}_{layer}": shape for kind, shape in kinds.items()}
            shapes |= {f"norm_a{layer}": (width,), f"norm_b{layer}": (width,)}
        return shapes

    def list_caches(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{kind}{layer}": (self.groups, self.context, self.head)
            for layer in range(self.layers)
            for kind in "kv"
        }

    def get_frequencies(self) -> Any:
        return 500_000 ** (-np.arange(0, self.head, 2, dtype=np.float32) / self.head)

    def step(self, w: dict[str, Any], token: Any, position: Any, cache: dict[str, Any]) -> Any:
        angles, cache = position * self.get_frequencies(), dict(cache)
        cos, sin = (f(angles).astype(jnp.bfloat16) for f in (jnp.cos, jnp.sin))

        def norm(x: Any, name: str) -> Any:
            wide = x.astype(jnp.float32)
            return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + EPSILON)).astype(
                x.dtype
            ) * w[name]

        def rotate(x: Any) -> Any:
            front, back = jnp.split(x.reshape(self.groups, -1, self.head), 2, -1)
            return jnp.concatenate([front * cos - back * sin, back * cos + front * sin], -1)

        x = w["table"][token]
        for i in range(self.layers):
            normed = norm(x, f"norm_a{i}")
            q, k, v = (normed @ w[f"{kind}_{i}"].T for kind in "qkv")
            for name, new in (f"k{i}", rotate(k)), (f"v{i}", v.reshape(self.groups, 1, -1)):
                cache[name] = jax.lax.dynamic_update_slice(cache[name], new, (0, position, 0))
            scores = jnp.einsum(
                "gqd,gsd->gqs", rotate(q), cache[f"k{i}"], preferred_element_type=jnp.float32
            )
            shares = jax.nn.softmax(
                jnp.where(jnp.arange(self.context) <= position, scores * self.head**-0.5, -jnp.inf)
            )
            x += (
                jnp.einsum("gqs,gsd->gqd", shares.astype(x.dtype), cache[f"v{i}"]).reshape(1, -1)
                @ w[f"o_{i}"].T
            )
            normed = norm(x, f"norm_b{i}")
            x += (jax.nn.silu(normed @ w[f"gate_{i}"].T) * (normed @ w[f"up_{i}"].T)) @ w[
                f"down_{i}"
            ].T
        return {"logits": norm(x, "norm") @ w["table"].T, "cache": cache}

    def bind_torch(
        self, w: dict[str, Any], cache: dict[str, Any], position: int
    ) -> Callable[[], Any]:
        """The same step with PyTorch's fused norm and attention, in the type of `w`."""
        import torch
        from torch.nn import functional

        device, dtype = w["table"].device, w["table"].dtype
        token, place = (torch.tensor([number], device=device) for number in (TOKEN, position))
        frequencies, keys = (
            torch.from_numpy(self.get_frequencies()).to(device),
            torch.arange(self.context, device=device),
        )

        def step() -> Any:
            angles, mask = place * frequencies, (keys <= place).view(1, 1, 1, -1)
            cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

            def norm(x: Any, name: str) -> Any:
                return functional.rms_norm(x, [self.width], w[name], EPSILON)

            def rotate(x: Any) -> Any:
                front, back = x.view(self.groups, -1, self.head).chunk(2, -1)
                return torch.cat([front * cos - back * sin, back * cos + front * sin], -1)

            x = w["table"][token]
            for i in range(self.layers):
                normed = norm(x, f"norm_a{i}")
                q, k, v = (normed @ w[f"{kind}_{i}"].T for kind in "qkv")
                k = cache[f"k{i}"].index_copy_(1, place, rotate(k))
                v = cache[f"v{i}"].index_copy_(1, place, v.view(self.groups, 1, -1))
                mixed = functional.scaled_dot_product_attention(
                    rotate(q)[None], k[None], v[None], mask
                )
                x = x + mixed.reshape(1, -1) @ w[f"o_{i}"].T
                normed = norm(x, f"norm_b{i}")
                x = (
                    x
                    + (functional.silu(normed @ w[f"gate_{i}"].T) * (normed @ w[f"up_{i}"].T))
                    @ w[f"down_{i}"].T
                )
            return norm(x, "norm") @ w["table"].T

        return step


def get_model(bundle: Bundle) -> Llama:
    return Llama(2, 128, 256, 2, 16, 200, 40) if bundle.is_rehearsal else Llama()


def prepare(bundle: Bundle) -> None:
    model = get_model(bundle)
    w, cache = (
        {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
        for shapes in (model.list_weights(), model.list_caches())
    )
    text = quant_peft.export(
        model.step, w, np.zeros(1, np.int32), np.int32(0), cache, donate="cache"
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_hollow(Path(scratch) / "w", model.list_weights(), ml_dtypes.bfloat16)
        scheme = f"int4:group={GROUP}"
        flags = [f"--quantize={scheme}", f"--rule=table={scheme}", "--external-weights"]
        bundle.compile(NAME, text, flags, Path(scratch) / "w")


def measure(bundle: Bundle) -> list[Row]:
    import torch

    from gpu import peers

    model, compiled = get_model(bundle), bundle.load(NAME)
    position, shapes = model.context - 2, model.list_weights() | model.list_caches()

    # Tensors of one shape have the same values, but each side has them in separate memory.
    def draw(shape: tuple[int, ...]) -> Any:
        values = torch.randn(shape, device=peers.DEVICE)
        return (
            values / 8 + 1
            if len(shape) == 1
            else values / shape[-1] ** 0.5
            if len(shape) == 2
            else values
        ).bfloat16()

    drawn = {shape: draw(shape) for shape in set(shapes.values())}
    on_host = {
        shape: x.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
        for shape, x in drawn.items()
    }

    def spread(make: Callable[[tuple[int, ...]], Any]) -> list[dict[str, Any]]:
        return [
            {name: make(shape) for name, shape in part.items()}
            for part in (model.list_weights(), model.list_caches())
        ]

    uploaded = {shape: compiled.upload(x) for shape, x in on_host.items()}
    packed = compiled["pack_weights"].bind_on_device(spread(uploaded.__getitem__)[0])()
    compiled.bind_weights(packed)
    token = np.array([TOKEN], np.int32)
    ours = compiled["main"].bind_on_device(
        token=token, position=position, cache=spread(on_host.__getitem__)[1]
    )

    rounded = {
        shape: peers.round_to_int4(x, GROUP) if len(shape) == 2 else x.float()
        for shape, x in drawn.items()
    }
    w, cache = spread(lambda shape: rounded[shape].clone() if len(shape) == 3 else rounded[shape])
    expected = model.bind_torch(w, cache, position)().cpu().numpy()
    require_close(NAME, ours()["logits"].read().astype(np.float32), expected, 5e-2)

    w, cache = spread(lambda shape: drawn[shape].clone())
    in_torch = peers.as_graph(model.bind_torch(w, cache, position))
    w, cache = spread(lambda shape: jax.device_put(on_host[shape], may_alias=False))
    # Flattening the weights on every call would be Python's time, not JAX's.
    names, leaves = list(w), tuple(w.values())
    jitted = jax.jit(
        lambda leaves, *rest: model.step(dict(zip(names, leaves, strict=True)), *rest),
        donate_argnums=3,
    )
    scalars = jax.device_put((token, np.int32(position)))

    def in_jax() -> None:
        results = jitted(leaves, *scalars, cache)
        cache.update(results["cache"])
        results["logits"].block_until_ready()

    own, *others = peers.measure([ours], [in_jax], [in_torch])
    best, peer = min(zip(others, ["JAX bf16", "PyTorch bf16, eager in a graph"], strict=True))
    read = packed.nbytes + sum(on_host[shape].nbytes for shape in model.list_caches().values())
    rate, limit = read / own, peers.memory_rate()
    return [
        Row(NAME, "tok/s", 1 / own, 1 / best, peer, best / own, TARGET),
        Row(f"{NAME}-rate", "GB/s", rate / 1e9, limit / 1e9, "memory", rate / limit, RATE_TARGET),
    ]


def list_jobs(bundle: Bundle) -> Iterator[Job]:
    yield NAME, partial(measure, bundle)
