"""The models that both transformers and llama.cpp define, and what sets each of them apart."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

GELU = "gelu_pytorch_tanh"
SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Family:
    architecture: str
    """llama.cpp's name."""
    kind: str
    """transformers' `model_type`."""
    definition: str
    sizes: Mapping[str, str] = field(default_factory=dict)
    """The config's key for each setting that not every family has."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """What a config may choose, and llama.cpp takes for granted."""
    experts: str | None = None
    """The config's key for their number."""
    dense_layers: str | None = None
    """The config's key for the number of layers before the first that has experts."""
    has_groups: bool = False
    """Whether its router may choose among groups of experts first, and scale their shares."""
    recurrence: Literal["delta", "mamba", "conv"] | None = None
    feed_forward: str = "mlp"
    """The name of that module."""
    norm_shift: int = 0
    """1 if transformers' norms multiply by one plus their weight."""
    query_norm: Literal["head", "row"] | None = None
    """Over what queries and keys are normalized."""
    bias_switch: str | None = "attention_bias"
    """The config's key that gives attention its biases."""
    has_output_bias: bool = False
    """Whether llama.cpp has a place for that of attention."""
    rotates_neighbours: bool = False
    """Whether llama.cpp does so. transformers rotates features that are half a head apart."""
    may_rotate_part: bool = False
    is_square: bool = False
    """Whether llama.cpp needs the heads to have as many features as the model."""
    head: Literal["optional", "required", "tied"] = "optional"
    """Without a head, llama.cpp takes the table."""
    has_draft_layers: bool = False
    """Whether a file may end in layers that only guess further tokens."""


_DENSE = {"feed_forward_length": "intermediate_size"}
_NARROW = {"expert_feed_forward_length": "moe_intermediate_size"}
SHARED_SIZE = "expert_shared_feed_forward_length"
_SHARED = _NARROW | {SHARED_SIZE: "shared_expert_intermediate_size"}
_DELTA = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_MAMBA = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
_CONV = _DENSE | {"shortconv.l_cache": "conv_L_cache"}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
_LOCAL = "num_local_experts"

_PLAIN = Family("", "", "", _DENSE)
_LLAMA = replace(_PLAIN, rotates_neighbours=True, has_output_bias=True)
_GRANITE = replace(_LLAMA, experts=_LOCAL, feed_forward="block_sparse_moe")
_GEMMA = replace(_PLAIN, norm_shift=1, head="tied", fixed={"hidden_activation": GELU})
_QWEN_35 = replace(
    _PLAIN,
    recurrence="delta",
    norm_shift=1,
    query_norm="head",
    may_rotate_part=True,
    has_draft_layers=True,
)
_QWEN_35_MOE = replace(_QWEN_35, sizes=_SHARED | _DELTA, experts="num_experts")
_LFM = replace(
    _PLAIN,
    recurrence="conv",
    feed_forward="feed_forward",
    query_norm="head",
    bias_switch=None,
    is_square=True,
)
_OLDER_MOE = replace(_PLAIN, experts="num_experts", is_square=True, head="required")
_NEMOTRON = replace(
    _PLAIN,
    sizes={
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "attention.head_count": "num_attention_heads",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
    },
    fixed={"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_conv_bias": True},
    recurrence="mamba",
    bias_switch=None,
    has_draft_layers=True,
)


def _vary(like: Family, architecture: str, kind: str, stem: str, **changes: Any) -> Family:
    definition = f"{stem}ForCausalLM"
    return replace(like, architecture=architecture, kind=kind, definition=definition, **changes)


_FAMILIES = [
    _vary(_LLAMA, "llama", "llama", "Llama"),
    _vary(_LLAMA, "llama", "mixtral", "Mixtral", experts=_LOCAL, bias_switch=None),
    _vary(_PLAIN, "qwen2", "qwen2", "Qwen2", bias_switch=None, is_square=True),
    _vary(
        _OLDER_MOE,
        *("qwen2moe", "qwen2_moe", "Qwen2Moe"),
        sizes=_DENSE | _SHARED,
        fixed=_ALL_SPARSE | {"norm_topk_prob": False},
        bias_switch="qkv_bias",
    ),
    _vary(_PLAIN, "qwen3", "qwen3", "Qwen3", query_norm="head"),
    _vary(
        _PLAIN,
        *("qwen3moe", "qwen3_moe", "Qwen3Moe"),
        sizes=_DENSE | _NARROW,
        fixed=_ALL_SPARSE,
        experts=_LOCAL,
        query_norm="head",
    ),
    _vary(_QWEN_35_MOE, "qwen3next", "qwen3_next", "Qwen3Next", fixed=_ALL_SPARSE),
    _vary(_QWEN_35, "qwen35", "qwen3_5_text", "Qwen3_5", sizes=_DENSE | _DELTA),
    _vary(_QWEN_35_MOE, "qwen35moe", "qwen3_5_moe_text", "Qwen3_5Moe"),
    _vary(_GEMMA, "gemma", "gemma", "Gemma", fixed={"hidden_act": GELU}),
    _vary(_GEMMA, "gemma2", "gemma2", "Gemma2"),
    _vary(_GEMMA, "gemma3", "gemma3_text", "Gemma3", query_norm="head", head="optional"),
    _vary(
        _PLAIN,
        *("glm4moe", "glm4_moe", "Glm4Moe"),
        sizes=_DENSE | _NARROW | {"expert_shared_count": "n_shared_experts"},
        experts="n_routed_experts",
        has_groups=True,
        dense_layers="first_k_dense_replace",
        query_norm="head",
        may_rotate_part=True,
        has_draft_layers=True,
    ),
    _vary(_LLAMA, "granite", "granite", "Granite"),
    _vary(_GRANITE, "granitemoe", "granitemoe", "GraniteMoe"),
    _vary(
        _GRANITE,
        *("granitehybrid", "granitemoehybrid", "GraniteMoeHybrid"),
        sizes=_DENSE | _MAMBA,
        fixed={"mamba_expand": 2, "mamba_proj_bias": False, "mamba_conv_bias": True},
        recurrence="mamba",
    ),
    _vary(
        _PLAIN,
        *("gpt-oss", "gpt_oss", "GptOss"),
        sizes={"expert_feed_forward_length": "intermediate_size"},
        fixed={"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True},
        experts=_LOCAL,
        has_output_bias=True,
        head="required",
    ),
    _vary(_LFM, "lfm2", "lfm2", "Lfm2", sizes=_CONV, fixed={"block_auto_adjust_ff_dim": False}),
    _vary(
        _LFM,
        *("lfm2moe", "lfm2_moe", "Lfm2Moe"),
        sizes=_CONV | _NARROW,
        fixed={"use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
        experts="num_experts",
        dense_layers="num_dense_layers",
    ),
    _vary(_NEMOTRON, "nemotron_h", "nemotron_h", "NemotronH"),
    _vary(
        _NEMOTRON,
        *("nemotron_h_moe", "nemotron_h", "NemotronH"),
        sizes={**_NEMOTRON.sizes, **_NARROW, SHARED_SIZE: "moe_shared_expert_intermediate_size"},
        has_groups=True,
        experts="n_routed_experts",
    ),
    _vary(
        _OLDER_MOE,
        *("olmoe", "olmoe", "Olmoe"),
        fixed={"norm_topk_prob": False, "clip_qkv": None},
        query_norm="row",
    ),
    _vary(_PLAIN, "phi3", "phi3", "Phi3", bias_switch=None, may_rotate_part=True, is_square=True),
    Family("gpt2", "gpt2", "GPT2LMHeadModel"),
]
BY_KIND = {each.kind: each for each in _FAMILIES} | {"mistral": _FAMILIES[0]}
ARCHITECTURES = list(dict.fromkeys(each.architecture for each in _FAMILIES))


def find_family(architecture: str, has_experts: bool = False) -> Family | None:
    """Some architectures are two families: one with experts, and one without."""
    own = [each for each in _FAMILIES if each.architecture == architecture]
    return min(own, key=lambda each: bool(each.experts) != has_experts, default=None)
