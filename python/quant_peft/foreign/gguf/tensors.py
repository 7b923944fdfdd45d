"""Each tensor that llama.cpp has for a model, and how it differs from transformers'.

Each is listed with a name that the gguf package maps to llama.cpp's. That is the name of its module
in transformers, unless the package knows only an older one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import numpy as np

from quant_peft.errors import Error
from quant_peft.foreign.gguf.families import BY_KIND, FULL, SLIDING, Family
from quant_peft.foreign.gguf.link import Indices, Link

TABLE, HEAD = "token_embd.weight", "output.weight"

_Config = Mapping[str, Any]
_Links = Iterator[tuple[str, Link]]
_OPTIONAL = {"is_optional": True}
_ENDS = {
    "nemotron_h": ("embeddings", "norm_f"),
    **dict.fromkeys(["lfm2", "lfm2_moe"], ("embed_tokens", "embedding_norm")),
}
"""The table and the last norm, where they have unusual names."""


def _list_module(
    name: str,
    shape: tuple[int, ...],
    bias: Mapping[str, Any] | None = None,
    alias: str | None = None,
    **how: Any,
) -> _Links:
    """`bias` says how the link of the bias differs, if there is one."""
    yield f"{alias or name}.weight", (link := Link(f"{name}.weight", shape, **how))
    if bias is not None:
        vector = replace(link, name=f"{name}.bias", shape=shape[:1], whole=None)
        yield f"{alias or name}.bias", replace(vector, is_transposed=False, **bias)


def _list_gpt2_block(config: _Config) -> _Links:
    width, inner = config["n_embd"], config["n_inner"]
    shapes = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (inner, width),
        "mlp.c_proj": (width, inner),
    }
    for name, shape in shapes.items():
        yield from _list_module(name, shape, {}, is_transposed=len(shape) == 2)


def _swap_runs(outer: int, inner: int, run: int, start: int = 0) -> Indices:
    """From [outer, inner, run] to [inner, outer, run], after `start` indices that stay."""
    moved = np.arange(outer * inner * run).reshape(outer, inner, run).swapaxes(0, 1)
    return np.concatenate([np.arange(start), start + moved.ravel()])


def _pair_halves(heads: int, head: int) -> Indices:
    return np.arange(heads * head).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def _take_pieces(groups: int, sizes: list[int], chosen: slice) -> Indices:
    """Each of the groups of rows has pieces of `sizes`. Those chosen come piece by piece."""
    rows = np.arange(groups * sum(sizes)).reshape(groups, -1)
    return np.concatenate([x.ravel() for x in np.split(rows, np.cumsum(sizes)[:-1], 1)[chosen]])


def _list_attention(config: _Config, family: Family) -> _Links:
    width, head = config["hidden_size"], config["head_dim"]
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    is_lfm, input_bias, output_bias = family.recurrence == "conv", None, None
    if family.kind == "qwen2" or config.get(family.bias_switch or ""):
        input_bias = _OPTIONAL
    if config.get("attention_bias") and family.kind != "glm4_moe":  # One switch serves all four.
        output_bias = _OPTIONAL | {"is_known": family.has_output_bias}
    if family.kind == "phi3":
        yield from _list_module("self_attn.qkv_proj", ((heads + 2 * shared) * head, width))
    # Next to DeltaNet, each head of queries comes with a gate.
    counts = {"q": heads * (2 if family.recurrence == "delta" else 1), "k": shared, "v": shared}
    for x, count in counts.items() if family.kind != "phi3" else ():
        is_paired = family.rotates_neighbours and x != "v"
        rows = partial(_pair_halves, count, head) if is_paired else None
        yield from _list_module(f"self_attn.{x}_proj", (count * head, width), input_bias, rows=rows)
        if family.query_norm and x != "v" and config.get("use_qk_norm", True):
            name = f"self_attn.{x}_{'layernorm' if is_lfm else 'norm'}"
            size = head if family.query_norm == "head" else width
            yield from _list_module(name, (size,), shift=family.norm_shift)
    name = "self_attn.out_proj" if is_lfm else "self_attn.o_proj"
    yield from _list_module(name, (width, heads * head), output_bias)
    if family.kind == "gpt_oss":
        yield "self_attn.sinks.weight", Link("self_attn.sinks", (heads,))


def _list_convolution(
    name: str, channels: int, taps: int, bias: Mapping[str, Any] | None = None, **how: Any
) -> _Links:
    shape, whole = (channels, taps), (channels, 1, taps)
    return _list_module(name, shape, bias, whole=whole, is_small=True, **how)


def _list_delta_net(config: _Config) -> _Links:
    width, head = config["hidden_size"], config["linear_key_head_dim"]
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    is_next, share = config["model_type"] == "qwen3_next", values // keys
    start, inner = 2 * keys * head, values * head

    def tile(run: int, start: int = 0) -> Any:
        """In Qwen3.5, llama.cpp repeats the list of key heads, and transformers each of them."""
        return None if is_next or share == 1 else partial(_swap_runs, keys, share, run, start)

    inputs = {"qkv": (start + inner, tile(head, start)), "z": (inner, tile(head))}
    inputs |= {"ba": (2 * values, None)} if is_next else dict.fromkeys("ba", (values, tile(1)))
    for x, (count, rows) in inputs.items():
        name = alias = f"linear_attn.in_proj_{x}"
        whole = None
        if is_next and x != "ba":
            name, whole = "linear_attn.in_proj_qkvz", (start + 2 * inner, width)
            sizes = [head, head, share * head, share * head]
            rows = partial(_take_pieces, keys, sizes, slice(3, 4) if x == "z" else slice(3))
        yield from _list_module(name, (count, width), None, alias, whole=whole, rows=rows)
    taps = config["linear_conv_kernel_dim"]
    yield from _list_convolution("linear_attn.conv1d", start + inner, taps, rows=tile(head, start))
    yield "linear_attn.dt_proj.bias", Link("linear_attn.dt_bias", (values,), rows=tile(1))
    yield "linear_attn.A_log", Link("linear_attn.A_log", (values,), rows=tile(1), is_logarithm=True)
    yield from _list_module("linear_attn.norm", (head,))
    yield from _list_module("linear_attn.out_proj", (width, inner), columns=tile(head), run=head)


def _list_mamba(config: _Config) -> _Links:
    sizes, width = BY_KIND[config["model_type"]].sizes, config["hidden_size"]
    names = "time_step_rank", "group_count", "state_size", "conv_kernel"
    heads, groups, state, taps = (config[sizes[f"ssm.{name}"]] for name in names)
    inner = heads * (config.get("mamba_d_head") or config["mamba_head_dim"])
    channels = inner + 2 * groups * state
    yield from _list_module("mamba.in_proj", (inner + channels + heads, width))
    yield from _list_convolution("mamba.conv1d", channels, taps, _OPTIONAL)
    yield "mamba.dt_proj.bias", Link("mamba.dt_bias", (heads,))
    for name in "mamba.A_log", "mamba.D":
        yield name, Link(name, (heads, 1), (heads,), is_small=True, is_logarithm=name != "mamba.D")
    yield from _list_module("mamba.norm", (groups, inner // groups), whole=(inner,), is_small=True)
    yield from _list_module("mamba.out_proj", (width, inner))


def _list_short_convolution(config: _Config) -> _Links:
    width = config["hidden_size"]
    yield from _list_module("conv.in_proj", (3 * width, width))
    yield from _list_convolution("conv.conv", width, config["conv_L_cache"])
    yield from _list_module("conv.out_proj", (width, width))


_RECURRENCES = {"delta": _list_delta_net, "mamba": _list_mamba, "conv": _list_short_convolution}


def _list_halves(alias: str, link: Link, groups: int, run: int) -> _Links:
    """transformers has one tensor for both, in which `run` rows of each take turns."""
    for half, x in enumerate(["gate", "up"]):
        rows = partial(_take_pieces, groups, [run, run], slice(half, half + 1))
        yield alias.format(x), replace(link, rows=rows)


def _list_gated(
    names: list[str], inner: int, width: int, alias: str, bias: Mapping[str, Any] | None = None
) -> _Links:
    """`names` are those of the gate, the way up and the way down. The first two may be one."""
    if len(names) == 2:
        fused = Link(f"{names[0]}.weight", (inner, width), (2 * inner, width))
        yield from _list_halves(f"{alias}.{{}}_proj.weight", fused, 1, inner)
    for name, x in zip(names[:-1], ["gate", "up"], strict=True) if names[2:] else ():
        yield from _list_module(name, (inner, width), bias, f"{alias}.{x}_proj")
    yield from _list_module(names[-1], (width, inner), bias, f"{alias}.down_proj")


def _list_experts(config: _Config, family: Family, count: int) -> _Links:
    width, module, is_oss = config["hidden_size"], family.feed_forward, family.kind == "gpt_oss"
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    router = f"{module}.{'router' if is_oss or module == 'block_sparse_moe' else 'gate'}"
    bias: dict[str, Any] | None = {} if is_oss else None
    yield from _list_module(router, (count, width), bias, "mlp.gate", is_small=True)
    if config.get("use_expert_bias"):
        yield f"{module}.expert_bias.bias", Link(f"{module}.expert_bias", (count,))
    if family.has_groups:
        yield (
            "mlp.gate.e_score_correction.bias",
            Link(f"{router}.e_score_correction_bias", (count,)),
        )
    turns = (count * inner, 1) if is_oss else (count, inner)
    up, down = f"{module}.experts.gate_up_proj", f"{module}.experts.down_proj"
    fused = Link(up, (count, inner, width), (count, 2 * inner, width), is_oss)
    if family.kind == "nemotron_h":  # Its experts have no gate.
        yield "mlp.experts.up_proj.weight", Link(f"{module}.experts.up_proj", fused.shape)
    else:
        yield from _list_halves("mlp.experts.{}_proj.weight", fused, *turns)
    yield "mlp.experts.down_proj.weight", Link(down, (count, width, inner), None, is_oss)
    if is_oss:
        fused = Link(f"{up}_bias", (count, inner), (count, 2 * inner), is_small=True)
        yield from _list_halves("mlp.experts.{}_proj.bias", fused, *turns)
        yield "mlp.experts.down_proj.bias", Link(f"{down}_bias", (count, width), is_small=True)


def _name_projections(module: str) -> list[str]:
    return [f"{module}.{x}_proj" for x in ("gate", "up", "down")]


def _list_feed_forward(config: _Config, family: Family, block: int) -> _Links:
    width, count = config["hidden_size"], config.get(family.experts or "", 0)
    is_sparse = count and block >= config.get(family.dense_layers or "", 0)
    if is_sparse:
        yield from _list_experts(config, family, count)
    if inner := config.get("shared_expert_intermediate_size"):
        shared = "mlp.shared_expert"
        yield from _list_gated(_name_projections(shared), inner, width, shared)
        yield from _list_module(f"{shared}_gate", (width,), whole=(1, width))
    elif inner := config.get("shared_intermediate_size"):
        names = ["shared_mlp.input_linear", "shared_mlp.output_linear"]
        yield from _list_gated(names, inner, width, "mlp.shared_expert" if is_sparse else "mlp")
    elif is_sparse and "n_shared_experts" in config:
        shared, inner = (
            "mlp.shared_experts",
            config["n_shared_experts"] * config["moe_intermediate_size"],
        )
        yield from _list_gated(_name_projections(shared), inner, width, shared)
    elif family.kind == "phi3":
        yield from _list_module("mlp.gate_up_proj", (2 * config["intermediate_size"], width))
        yield from _list_module("mlp.down_proj", (width, config["intermediate_size"]))
    elif not is_sparse:
        numbered = [f"feed_forward.w{number}" for number in (1, 3, 2)]
        names = numbered if family.recurrence == "conv" else _name_projections("mlp")
        bias = _OPTIONAL if config.get("mlp_bias") else None
        yield from _list_gated(names, config["intermediate_size"], width, "mlp", bias)


def is_recurrent(config: _Config, block: int) -> bool:
    types = config.get("layer_types", ())
    return block < len(types) and types[block] not in (FULL, SLIDING)


def _list_nemotron_layer(config: _Config, family: Family, kind: str) -> _Links:
    width, module, inner = config["hidden_size"], "mlp", config["intermediate_size"]
    if kind == "moe":
        yield from _list_experts(config, family, config["n_routed_experts"])
        module, inner = "mlp.shared_experts", config["moe_shared_expert_intermediate_size"]
    if kind in ("moe", "mlp"):
        bias = _OPTIONAL if config["mlp_bias"] and kind == "mlp" else None
        yield from _list_module(f"{module}.up_proj", (inner, width), bias)
        yield from _list_module(f"{module}.down_proj", (width, inner), bias)
    else:
        yield from _list_attention(config, family) if kind == FULL else _list_mamba(config)


def _list_block(config: _Config, family: Family, block: int) -> _Links:
    if family.kind == "nemotron_h":
        yield from _list_module("norm", (config["hidden_size"],), None, "input_layernorm")
        for alias, link in _list_nemotron_layer(config, family, config["layers_block_type"][block]):
            yield alias, replace(link, name=f"mixer.{link.name.partition('.')[2]}")
        return
    norms = ["input_layernorm", "post_attention_layernorm"]
    if family.recurrence == "conv":
        norms = ["operator_norm", "ffn_norm"]
    if family.architecture in ("gemma2", "gemma3"):
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    for name in norms:
        yield from _list_module(name, (config["hidden_size"],), shift=family.norm_shift)
    if family.recurrence and is_recurrent(config, block):
        yield from _RECURRENCES[family.recurrence](config)
    else:
        yield from _list_attention(config, family)
    yield from _list_feed_forward(config, family, block)


def list_links(config: _Config) -> _Links:
    """With their names in GGUF, for a config that `read_config` gave."""
    family = BY_KIND[config["model_type"]]
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    # The names of the first block serve for all, however many a file claims to have.
    known = gguf.get_tensor_name_map(numbers[family.architecture], 1)

    def translate(alias: str) -> str:
        if (key := known.get_name(alias, (".weight", ".bias"))) is None:
            raise Error(f"the gguf package has no name for '{alias}'; install a later version")
        return key

    is_gpt2 = family.kind == "gpt2"
    width = config["n_embd" if is_gpt2 else "hidden_size"]
    table = config["vocab_size"], width
    if is_gpt2:
        blocks, last = "transformer.h", _list_module("transformer.ln_f", (width,), {})
        yield TABLE, Link("transformer.wte.weight", table)
        yield "position_embd.weight", Link("transformer.wpe.weight", (config["n_positions"], width))
    else:
        lookup, norm = _ENDS.get(family.kind, ("embed_tokens", "norm"))
        alias = "model.embedding_norm" if family.recurrence == "conv" else "model.norm"
        blocks = "model.layers"
        last = _list_module(f"model.{norm}", (width,), None, alias, shift=family.norm_shift)
        yield TABLE, Link(f"model.{lookup}.weight", table)
    for block in range(config["n_layer" if is_gpt2 else "num_hidden_layers"]):
        links = _list_gpt2_block(config) if is_gpt2 else _list_block(config, family, block)
        for alias, link in links:
            key = translate(f"{blocks}.0.{alias}").replace(".0.", f".{block}.", 1)
            yield key, replace(link, name=f"{blocks}.{block}.{link.name}")
    yield from ((translate(alias), link) for alias, link in last)
    if not config["tie_word_embeddings"]:
        yield HEAD, Link("lm_head.weight", table)
