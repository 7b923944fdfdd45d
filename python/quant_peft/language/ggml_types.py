"""The types that llama.cpp gives to a model's layers: its mixes, and what rows fall back to."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from quant_peft.checkpoints.layers import Layer, drop_routers
from quant_peft.language.options import MIXES, CompileOptions
from quant_peft.query.rules import write_patterns

SUPER_BLOCK, BLOCK = 256, 32
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}
_FINER = "q6_k"
_VALUES = "v_proj", "c_attn", "qkv_proj", "query_key_value", "Wqkv", "in_proj_qkv", "in_proj_qkvz"
_DOWN = "down_proj", "mlp.c_proj", "dense_4h_to_h", "fc2", ".w2", "output_linear"
_DEPTH_OF_70B = 80


def fit_to_rows(scheme: str, width: int) -> str:
    """A GGUF file holds only whole super-blocks."""
    return _FALLBACKS.get(scheme, scheme) if width % SUPER_BLOCK else scheme


def may_fall_back(scheme: str) -> bool:
    return scheme in _FALLBACKS


def write_rules(schemes: Mapping[str, str]) -> list[str]:
    """For the schemes of modules or weights, by their names."""
    names = defaultdict(list)
    for name, scheme in schemes.items():
        names[scheme].append(name)
    return [f"{text}={scheme}" for scheme, own in names.items() for text in write_patterns(own)]


def _gets_more_bits(number: int, count: int) -> bool:
    """The first eighth, the last, and every third between."""
    return not count // 8 <= number < 7 * count // 8 or (number - count // 8) % 3 == 2


def choose_mix_types(mix: str, layers: Sequence[Layer]) -> dict[str, str]:
    """By the layer's name, whatever the length of its rows. Routers get none."""
    chosen = {layer.name: _FINER if layer.is_head else MIXES[mix] for layer in layers}
    stacks = [layer.name for layer in layers if layer.experts]
    chosen = {name: chosen[name] for name in drop_routers(chosen, stacks)}
    values = [name for name in chosen if name.endswith(_VALUES)]
    for number, name in enumerate(values):
        if _gets_more_bits(number, len(values)):
            chosen[name] = _FINER
        elif len(values) == _DEPTH_OF_70B:
            chosen[name] = "q5_k"
    # With shared experts, a block has several ways down, which get the same type.
    blocks = {x: re.sub(r"(?<=\d)\..*", "", x) for x in chosen if x.endswith(_DOWN)}
    numbers = {block: number for number, block in enumerate(dict.fromkeys(blocks.values()))}
    chosen |= {x: _FINER for x, at in blocks.items() if _gets_more_bits(numbers[at], len(numbers))}
    return chosen


def expand_mix(
    options: CompileOptions, layers: Sequence[Layer], table_layers: Sequence[str], falls_back: bool
) -> CompileOptions:
    """Spells out the mix that `options` name as rules, which come after their own."""
    assert options.quantize is not None
    usual, wanted = MIXES[options.quantize], choose_mix_types(options.quantize, layers)

    def fit(scheme: str, layer: Layer) -> str:
        return fit_to_rows(scheme, layer.inputs) if falls_back else scheme

    table = options.table
    ruled = [x for x in layers if x.name in wanted and not (x.is_head and table)]
    chosen = {x.name: fit(wanted[x.name], x) for x in ruled}
    rules = options.list_rules() + write_rules(chosen)
    for head in (layer for layer in layers if layer.is_head and table is None):
        table = fit(_FINER if head.tied_to else usual, head)
    if table_layers and table:
        # A table of positions stays in float.
        rules += f"{'|'.join(table_layers)}={table}", "<tables>=none"
    return dataclasses.replace(options, quantize=usual, table=table, rules=rules, rules_file=None)
