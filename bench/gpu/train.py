"""The step of `bench/run train`, with random weights, against the same step in PyTorch in f32.

A GPU machine may have neither transformers nor PEFT, so the peer is spelled out here.
"""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import quant_peft
from gpu.bundle import Bundle, Job, require_close
from quant_peft.language import Checkpoint, CompileOptions
from quant_peft.tensors.files import write_hollow
from quant_peft.training.compilation import resolve_options, write_arguments
from timing import Row
from train_steps import ALPHA, CLIP, LEARNING_RATE, RANK, RECIPE, TOKENS

NAME, EPSILON, THETA, CHECKED_STEPS = "135m-train", 1e-5, 100_000.0, 3
TABLE = "model.embed_tokens.weight"


@dataclasses.dataclass(frozen=True)
class Llama:
    layers: int = 30
    width: int = 576
    inner: int = 1536
    groups: int = 3
    head: int = 64
    vocabulary: int = 49152
    tokens: int = TOKENS

    def to_config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_attention_heads": self.width // self.head,
            "num_key_value_heads": self.groups,
            "vocab_size": self.vocabulary,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
            "tie_word_embeddings": True,
        }

    def list_weights(self) -> dict[str, tuple[int, ...]]:
        width, keys = self.width, self.groups * self.head
        block: dict[str, tuple[int, ...]] = {
            "input_layernorm": (width,),
            **{f"self_attn.{kind}_proj": (width, width) for kind in "qo"},
            **{f"self_attn.{kind}_proj": (keys, width) for kind in "kv"},
            "post_attention_layernorm": (width,),
            **{f"mlp.{kind}_proj": (self.inner, width) for kind in ("gate", "up")},
            "mlp.down_proj": (width, self.inner),
        }
        return {TABLE: (self.vocabulary, width), "model.norm.weight": (width,)} | {
            f"model.layers.{index}.{name}.weight": shape
            for index in range(self.layers)
            for name, shape in block.items()
        }

    def bind_loss(
        self, w: dict[str, Any], adapters: dict[str, Any], text: Any
    ) -> Callable[[], Any]:
        import torch
        from torch.nn import functional

        frequencies = THETA ** (-torch.arange(0, self.head, 2) / self.head)
        angles = torch.outer(torch.arange(self.tokens), frequencies).to(text.device)
        cos, sin = angles.cos(), angles.sin()

        def norm(x: Any, name: str) -> Any:
            return functional.rms_norm(x, [self.width], w[f"{name}.weight"], EPSILON)

        def project(x: Any, name: str) -> Any:
            a, b = (adapters[f"adapters/{name}_proj/lora/{letter}"] for letter in "ab")
            return torch.addmm(x @ w[f"{name}_proj.weight"].T, x @ a, b, alpha=ALPHA / RANK)

        def rotate(x: Any) -> Any:
            front, back = x.chunk(2, -1)
            return torch.cat([front * cos - back * sin, back * cos + front * sin], -1)

        def attend(x: Any, name: str) -> Any:
            q, k, v = (
                project(x, f"{name}.{kind}").view(1, self.tokens, -1, self.head).transpose(1, 2)
                for kind in "qkv"
            )
            # The fused kernels that take f32 do not take grouped queries.
            k, v = (y.repeat_interleave(q.shape[1] // self.groups, 1) for y in (rotate(k), v))
            mixed = functional.scaled_dot_product_attention(rotate(q), k, v, is_causal=True)
            return project(mixed.transpose(1, 2).reshape(self.tokens, -1), f"{name}.o")

        def compute_loss() -> Any:
            x = w[TABLE][text[:-1]]
            for block in (f"model.layers.{index}" for index in range(self.layers)):
                x = x + attend(norm(x, f"{block}.input_layernorm"), f"{block}.self_attn")
                normed = norm(x, f"{block}.post_attention_layernorm")
                gate, up = (project(normed, f"{block}.mlp.{kind}") for kind in ("gate", "up"))
                x = x + project(functional.silu(gate) * up, f"{block}.mlp.down")
            return functional.cross_entropy(norm(x, "model.norm") @ w[TABLE].T, text[1:])

        return compute_loss


def get_model(bundle: Bundle) -> Llama:
    return Llama(1, 64, 96, 2, 16, 100, 16) if bundle.is_rehearsal else Llama()


def prepare(bundle: Bundle) -> None:
    from quant_peft.architectures.functions import Exporter

    model = get_model(bundle)
    with tempfile.TemporaryDirectory() as scratch:
        source, weights = Path(scratch, "model.mlir"), Path(scratch, "model.safetensors")
        Path(scratch, "config.json").write_text(json.dumps(model.to_config()))
        write_hollow(weights, model.list_weights(), np.float32)
        exporter = Exporter(NAME, model.to_config(), Checkpoint(scratch).list_tensors())
        source.write_text(exporter.export_pass(model.tokens), encoding="utf-8")
        options = CompileOptions(quantize="q4_0", table="int8", gpu=bundle.chip)
        options = resolve_options(options, RECIPE)
        arguments = write_arguments(options, RECIPE, exporter.layers, exporter.table_layers)
        arguments["flags"].append("--external-weights")
        quant_peft.compile_files(source, bundle.locate(NAME), weights=weights, **arguments)


def dequantize(name: str, weight: NDArray[np.float32]) -> NDArray[np.float32]:
    if name == TABLE:
        scale = 127 * (1 / abs(weight).max(1, keepdims=True))
        return np.rint(weight * scale) / scale
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    return gguf.dequantize(gguf.quantize(weight, q4_0), q4_0) if weight.ndim == 2 else weight


def measure(bundle: Bundle) -> list[Row]:
    import torch

    from gpu import peers

    model, compiled, random = get_model(bundle), bundle.load(NAME), np.random.default_rng(0)
    weights = {
        name: random.standard_normal(shape, np.float32) / shape[-1] ** 0.5 + (len(shape) == 1)
        for name, shape in model.list_weights().items()
    }
    compiled.pack_weights(weights)
    trainer = quant_peft.Trainer(compiled)
    text = random.integers(0, model.vocabulary, model.tokens + 1, np.int32)

    def ours() -> Any:
        trainer.accumulate(tokens=text[:-1], targets=text[1:])
        return trainer.update()

    def upload(values: NDArray[Any]) -> Any:
        return torch.from_numpy(values).to(peers.DEVICE)

    adapters = {name: upload(x.read()).requires_grad_() for name, x in trainer.parameters.items()}
    rounded = {name: upload(dequantize(name, x)) for name, x in weights.items()}
    compute_loss = model.bind_loss(rounded, adapters, upload(text).long())
    parameters = list(adapters.values())
    optimizer = torch.optim.AdamW(
        parameters, LEARNING_RATE, weight_decay=0, fused=True, capturable=peers.DEVICE == "cuda"
    )

    def peer() -> Any:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        return loss.detach(), norm

    for step in range(CHECKED_STEPS):
        update, (loss, norm) = ours(), (x.cpu().numpy() for x in peer())
        require_close(f"loss {step}", np.array(update.loss), loss, 1e-3)
        require_close(f"gradient norm {step}", np.array(update.gradient_norm), norm, 1e-2)

    is_graph = peers.can_be_captured(peer)
    own, other = peers.measure([ours], [peers.as_graph(peer) if is_graph else peers.waited(peer)])
    name = "PyTorch f32, eager" + " in a graph" * is_graph
    return [Row(NAME, "tok/s", model.tokens / own, model.tokens / other, name, other / own, None)]


def list_jobs(bundle: Bundle) -> Iterator[Job]:
    yield NAME, partial(measure, bundle)
