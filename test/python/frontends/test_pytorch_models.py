"""Whole PyTorch modules: transformers' models, names, weights and state."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import quant_peft
from helpers.environment import ROOT, list_kernels
from helpers.torch_modules import Compiled, Formula, draw
from quant_peft.pytorch import export

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
DECODER = {**SIZES, "vocab_size": 50, "num_key_value_heads": 2}
ARCHITECTURES = {
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 4, "vocab_size": 50},
    "LlamaForCausalLM": DECODER,
    "Qwen2ForCausalLM": {**DECODER, "attn_implementation": "eager"},
    "Gemma3ForCausalLM": {
        **DECODER,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "sliding_window": 3,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "BertModel": {**SIZES, "vocab_size": 50},
    "ViTForImageClassification": {**SIZES, "image_size": 12, "patch_size": 4},
}
TOKENS = {
    "input_ids": torch.tensor([[0, 0, 7, 49, 3, 3], [5, 1, 30, 2, 8, 11]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6]),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def create(name, **changes):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**ARCHITECTURES[name] | changes)).eval()


def list_layers(compiled):
    """The scheme of each layer, by the dotted name of its module."""
    layers = (layer for layer in compiled.report["layers"] if layer["kind"] != "other")
    return {layer["layer"].replace("/", "."): layer["scheme"] for layer in layers}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(tmp_path, name):
    model = create(name)
    # Biases and scales start as 0 and 1, which would hide mistakes.
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    inputs = {"pixel_values": draw(2, 3, 12, 12)} if "ViT" in name else TOKENS
    exported = export(model, (), inputs)
    expected = model(**inputs)
    expected = {key: value for key, value in expected.items() if torch.is_tensor(value)}
    assert exported.inputs == list(inputs)
    assert exported.results == list(expected)
    assert_close(dict(Compiled(tmp_path, exported)(**inputs)), expected)

    quantized = Compiled(tmp_path, exported, quantize="int4", table="int4", flags=["--target=cuda"])
    kinds = nn.Linear | nn.Embedding | nn.Conv2d | Conv1D
    modules = [path for path, module in model.named_modules() if isinstance(module, kinds)]
    assert list_layers(quantized) == dict.fromkeys(modules, "int4")
    assert any("attention" in kernel for kernel in list_kernels(quantized.path))


def test_mixture_of_experts(tmp_path):
    sizes = DECODER | {"num_local_experts": 4}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).eval()
    compiled = Compiled(tmp_path, export(model, (), TOKENS))
    assert_close(compiled(**TOKENS).logits, model(**TOKENS).logits)
    stacks = {f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert stacks < set(list_layers(compiled))


def test_bf16_is_as_close_to_f32_as_in_pytorch(tmp_path):
    model = create("LlamaForCausalLM").bfloat16()
    exported = export(model, (), TOKENS)
    ours, theirs = Compiled(tmp_path, exported)(**TOKENS).logits, model(**TOKENS).logits
    exact = model.float()(**TOKENS).logits
    assert ours.dtype == torch.bfloat16
    assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()
    # The two heads of keys and values are not repeated for the four of the queries.
    products = [line for line in exported.text.splitlines() if "batching_dimensions" in line]
    assert [line.count("tensor<2x2x6x8xbf16>") for line in products] == [1, 1]


def test_meta_module_with_a_checkpoint_of_other_names_and_types(tmp_path):
    model = create("LlamaForCausalLM", tie_word_embeddings=True)
    model.load_state_dict({name: value.half() for name, value in model.state_dict().items()})
    with torch.device("meta"):
        hollow = create("LlamaForCausalLM", tie_word_embeddings=True)
    with pytest.raises(quant_peft.CompileError, match=r"rotary_emb\.inv_freq.*meta device"):
        export(hollow, (), TOKENS)

    hollow.model.rotary_emb = model.model.rotary_emb
    state = {k: v for k, v in model.state_dict().items() if "embed_tokens" not in k}
    checkpoint = {f"file/{name}": value.half() for name, value in state.items()}
    stored = {name: (f"file/{name}", torch.half) for name in state}
    exported = export(hollow, (), TOKENS, stored=stored)
    assert exported.aliases == {"lm_head.weight": "model.embed_tokens.weight"}
    assert hollow.lm_head.weight.is_meta
    assert_close(Compiled(tmp_path, exported, checkpoint)(**TOKENS).logits, model(**TOKENS).logits)

    rules = ["embed_tokens=int4", "layers.0.mlp=q4_0"]
    layers = list_layers(Compiled(tmp_path, exported, checkpoint, quantize="int4", rules=rules))
    assert (layers["lm_head"], layers["model.embed_tokens"]) == ("int8", "int4")
    assert layers["model.layers.0.mlp.up_proj"] == "q4_0"


class Named(nn.Module):
    ODD = 'a "b"\\\n[é]'

    def __init__(self):
        super().__init__()
        self.weight, self.unused = nn.Parameter(draw(3)), nn.Parameter(draw(2))
        self.parts = nn.ModuleDict({"é[x]": nn.Linear(3, 3)})
        self.register_buffer("shift", draw(1, 3))
        self.register_buffer("mask", torch.tensor([True, False, True]), persistent=False)
        self.plain = draw(2, 3)

    def forward(self, weight, tree, *rest, scale=1, **more):
        y = self.parts["é[x]"](weight * self.weight + tree["shift"] + self.shift) * scale
        return {self.ODD: y + self.plain, "nested": [None, rest[0] * self.mask, 3, more["extra"]]}


def test_names_and_trees(tmp_path):
    module, x = Named(), draw(2, 3)
    args, kwargs = (x, {"shift": 2 * x, "none": None}, x), {"extra": -x, "scale": 2}
    exported = export(module, args, kwargs)
    assert exported.inputs == ["weight_", "tree/shift_", "rest/0", "extra"]
    assert exported.results == [Named.ODD, "nested/1", "nested/3"]
    assert list(exported.weights) == list(module.state_dict())
    compiled = Compiled(tmp_path, exported)
    assert_close(compiled(*args, **kwargs), module(*args, **kwargs))
    assert list(list_layers(compiled)) == ["parts.é_x_"]
    assert export(nn.ReLU(), (x,)).results == ["output"]


class Decoder(nn.Module):
    def forward(self, cache, rows, start, places):
        steps = start + torch.arange(rows.shape[1])
        assigned = cache[1].clone()
        assigned[:, steps] = rows
        return {
            "cache": [cache[0].index_copy(1, steps, rows), assigned],
            "anywhere": rows.index_copy(1, places, rows),
        }


def test_a_cache_is_updated_in_place(tmp_path):
    cache, rows, places = [draw(2, 6, 4), -draw(2, 6, 4)], draw(2, 3, 4), torch.tensor([2, 0, 1])
    exported = export(Decoder(), (cache, rows, torch.tensor(0), places), donate=["cache"])
    assert exported.text.count("dynamic_update_slice") == 2
    compiled = Compiled(tmp_path, exported)
    for start in torch.tensor([0, 3]):
        expected = Decoder()(cache, rows, start, places)
        assert_close(compiled(cache, rows, start, places), expected)
        assert_close(cache, expected["cache"])
    for start in torch.tensor([-1, 4]):
        with pytest.raises(quant_peft.Error, match=r"an index is outside|crosses zero"):
            compiled(cache, -rows, start, places)
        assert_close(cache, expected["cache"])

    for name, message in [("cach", "the inputs are cache/0"), ("rows", "no result has that name")]:
        with pytest.raises(ValueError, match=message):
            export(Decoder(), (cache, rows, start, places), donate=[name])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 2))

    def forward(self, x):
        self.total = self.total + x
        return self.total


@pytest.mark.parametrize(
    ("module", "argument", "message"),
    [
        (nn.ReLU(inplace=True), draw(2, 2), "changes its input 'input' in place"),
        (nn.BatchNorm1d(2), draw(2, 2), r"changes its tensor 'running_mean'; call eval\(\)"),
        (Counter(), draw(2, 2), "changes its tensor 'total'"),
        (Formula(lambda xs: xs.append(-xs[0]) or xs[0]), [draw(2)], "its input 'args/0/1'"),
        (nn.ReLU(), object(), "the input 'input' is a object"),
        (nn.Identity(), torch.zeros(2, dtype=torch.complex64), "argument 'input'.*complex64"),
        (Formula(lambda x: (x, slice(x))), draw(2), "the result '1' is a slice"),
        (Formula(lambda x: None), draw(2), "returns no tensor"),
    ],
)
def test_refused_modules(module, argument, message):
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(quant_peft.CompileError, match=message):
        export(module, (argument,))
    assert_close(module.state_dict(), before)


def test_graph_from_torch_compile(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.GELU()), nn.Linear(8, 2))
    texts = []

    def backend(graph, examples):
        exported = export(graph, tuple(examples))
        texts.append(exported.text)
        return Compiled(tmp_path, exported)

    x = draw(3, 4)
    torch.compiler.reset()  # Or the shapes of earlier tests make these dynamic.
    assert_close(torch.compile(model, backend=backend)(x), model(x))
    assert 'loc("0.0/aten.linear.default")' in texts[0]
    assert_close(Compiled(tmp_path, export(torch.fx.symbolic_trace(model), (x,)))(x), model(x))


def test_neither_jax_nor_transformers_is_imported():
    code = "import sys, quant_peft.pytorch; assert not {'jax', 'transformers'} & set(sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("BertForMaskedLM", "google-bert/bert-base-uncased"),
        ("ViTForImageClassification", "google/vit-base-patch16-224"),
    ],
)
def test_real_weights(tmp_path, kind, name):
    options = {"use_safetensors": True, "trust_remote_code": False}
    model = getattr(transformers, kind).from_pretrained(name, **options).eval()
    if "ViT" in kind:
        inputs = {"pixel_values": nn.functional.interpolate(draw(1, 3, 7, 7).tanh(), size=224)}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        texts = [
            "The capital of France is [MASK].",
            "A compiler turns source [MASK] into programs.",
        ]
        inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    exported = export(model, (), inputs)
    ours, theirs = Compiled(tmp_path, exported)(**inputs).logits, model(**inputs).logits
    quantized = Compiled(tmp_path, exported, quantize="int8")(**inputs).logits

    # Twelve layers amplify f32's rounding, so both are measured against f64.
    doubled = {k: v.double() if v.is_floating_point() else v for k, v in inputs.items()}
    exact = model.double()(**doubled).logits
    errors = [float((x - exact).norm() / exact.norm()) for x in (ours, theirs, quantized)]
    print(f"{name}: f32 {errors[0]:.1e}, eager f32 {errors[1]:.1e}, int8 {errors[2]:.1e}")
    assert errors[0] < 2 * errors[1]
    assert errors[2] < 0.05
    assert torch.equal(ours.argmax(-1), theirs.argmax(-1))
