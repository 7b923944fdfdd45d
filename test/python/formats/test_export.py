"""Writing GGUF and compressed-tensors. The formats' own packages read the results."""

# ruff: noqa: F811

import json
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import quant_peft
from helpers.command_line import edit_json, refuse, run  # noqa: F401
from helpers.format_checks import (
    RECORDED,
    assert_same_weights,
    compute_logits,
    dequantize,
    own_cache,  # noqa: F401
    read_checkpoint,
    read_gguf,
    read_through_compiler,
    run_compiled,
    save_packed,
    slow,
)
from helpers.format_models import (
    LLAMA_3_ROPE,
    MODELS,
    TEXT,
    YARN,
    make_tokenizer,
    save_model,
    save_wide_model,
)
from helpers.reference import assert_close
from quant_peft.checkpoints.text import load_tokenizer
from quant_peft.cli import main
from quant_peft.formats import InexactExportError
from quant_peft.language import CompileOptions, open_checkpoint, quantize_checkpoint

Type = gguf.GGMLQuantizationType
DOWN = "model.layers.0.mlp.down_proj.weight"
pytestmark = pytest.mark.filterwarnings("ignore:.*(dequantized to f32|quantization_config)")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    save_wide_model(folder := tmp_path_factory.mktemp("wide"))
    return folder


def load_compressed(folder):
    """A first call unpacks the layers."""
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(problems.values()), problems
    return model, compute_logits(model)


def compile_as(folder, scratch, table, **options):
    return run_compiled(
        open_checkpoint(folder), scratch, rules=[f"embed_tokens|lm_head={table}"], **options
    )[0]


# GGUF


@pytest.mark.parametrize("name", MODELS)
def test_a_float_file_is_what_llama_cpps_converter_writes(tmp_path, name):
    save_model(tmp_path, name)
    done = quant_peft.export_model(tmp_path, tmp_path / "m.gguf", "gguf", quantize="none")
    (settings, tensors), (theirs, expected) = map(read_gguf, [done.path, RECORDED / f"{name}.gguf"])
    assert tensors.keys() == expected.keys()
    for key, tensor in expected.items():
        tolerance = 1e-6 if key == "rope_freqs.weight" else 0
        np.testing.assert_allclose(dequantize(tensors[key]), dequantize(tensor), tolerance, 0, key)

    # Without a SentencePiece file, the converter has no scores and cannot tell the unknown token.
    prefixes = f"{theirs['general.architecture']}.", "tokenizer.", "general.architecture"
    lacking = ("scores", "token_type") if theirs["tokenizer.ggml.model"] == "llama" else ()
    wanted = {k: v for k, v in theirs.items() if k.startswith(prefixes) and not k.endswith(lacking)}
    assert {key: settings.get(key) for key in wanted} == wanted


@pytest.mark.parametrize("name", [slow("llama"), "gpt2"])
def test_the_blocks_are_ggmls(tmp_path, run, name):
    save_model(tmp_path, name)
    answer = run("export", tmp_path, "-o", tmp_path / "m.gguf", "--quantize=q4_0", "--json")
    assert (answer["inexact"], answer["bytes"]) == ([], (tmp_path / "m.gguf").stat().st_size)
    settings, tensors = read_gguf(tmp_path / "m.gguf")
    assert settings["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
    for key, original in read_gguf(RECORDED / f"{name}.gguf")[1].items():
        if len(original.shape) == 2:
            kind = Type.Q8_0 if key in ("token_embd.weight", "output.weight") else Type.Q4_0
            assert tensors[key].tensor_type == kind
            assert (
                tensors[key].data.tobytes() == gguf.quantize(dequantize(original), kind).tobytes()
            )


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"quantize": "q4_1"}, Type.Q4_1),
        ({"quantize": "int4:group=64:step=f16"}, Type.Q4_0),
        ({"quantize": "int8:channel:step=f16"}, Type.Q8_0),
        ({"quantize": "q4_0", "method": "mse"}, Type.Q4_0),
    ],
)
def test_an_exact_file_is_the_compiled_model(wide, tmp_path, options, kind):
    done = quant_peft.export_model(wide, tmp_path / "m.gguf", "gguf", **options)
    tensor = read_gguf(done.path)[1]["blk.0.ffn_down.weight"]
    assert tensor.tensor_type == kind
    logits, _ = run_compiled(open_checkpoint(done.path), tmp_path)
    assert_close(logits, compile_as(wide, tmp_path, "q8_0", **options))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_an_imported_file_is_written_back_block_for_block(tmp_path, name):
    source = RECORDED / f"{name}-q4_0.gguf"
    tensors = read_gguf(quant_peft.export_model(source, tmp_path / "m.gguf", "gguf").path)[1]
    for key, original in read_gguf(source)[1].items():
        if original.tensor_type == Type.Q5_0 or key == "rope_freqs.weight":
            np.testing.assert_allclose(
                dequantize(tensors[key]), dequantize(original), 1e-6 * ("rope" in key)
            )
        else:
            assert tensors[key].tensor_type == original.tensor_type
            assert tensors[key].data.tobytes() == original.data.tobytes()


@pytest.mark.parametrize("case", ["autogptq-gpt2", "autogptq-8-channel"])
def test_symmetric_gptq_is_exact_in_gguf(tmp_path, case):
    model = save_packed(tmp_path, case)
    done = quant_peft.export_model(tmp_path, tmp_path / "m.gguf", "gguf")
    assert ("Q4_0" if "gpt2" in case else "Q8_0") in done.elements
    assert_same_weights(read_checkpoint(open_checkpoint(done.path)), model)


@pytest.mark.parametrize(
    ("case", "reason", "kind"),
    [
        ("autoawq", "and 6 more, the steps and offsets of .*asym.* f16 of Q4_1", Type.Q4_1),
        ("autogptq-ordered", r"\(g_idx\), so the values are written as F16", Type.F16),
        ("gptqmodel-8-v1", "zero points, which Q8_0 lacks", Type.F16),
    ],
)
def test_other_gptq_is_not(tmp_path, capfd, refuse, case, reason, kind):
    expected, output = save_packed(tmp_path, case).get_parameter(DOWN), tmp_path / "m.gguf"
    output.write_text("older")
    refuse(
        f"cannot be exact: in 'model.*{reason}.* --allow-inexact", "export", tmp_path, "-o", output
    )
    assert output.read_text() == "older"
    assert main(["export", str(tmp_path), "-o", str(output), "--allow-inexact"]) == 0
    assert re.search(f"warning: the export is not exact: .*{reason}", capfd.readouterr().err)
    tensor = read_gguf(output)[1]["blk.0.ffn_down.weight"]
    assert tensor.tensor_type == kind
    assert_close(dequantize(tensor), expected, 2**-11)


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        ("int4:group=32", "divides by its scales"),
        slow("int4:group=16:step=f16", "groups of 16 are no whole blocks"),
        slow("int8:group=32:step=f32", "steps of .* are rounded to the f16 of Q8_0"),
        slow("nf4", "not evenly spaced"),
    ],
)
def test_schemes_that_gguf_lacks(wide, tmp_path, scheme, reason):
    with pytest.raises(InexactExportError, match=reason):
        quant_peft.export_model(wide, tmp_path / "m.gguf", "gguf", quantize=scheme)
    assert not list(tmp_path.iterdir())
    done = quant_peft.export_model(
        wide, tmp_path / "m.gguf", "gguf", quantize=scheme, allow_inexact=True
    )
    codes = quantize_checkpoint(open_checkpoint(wide), CompileOptions(scheme, "q8_0"))
    expected = read_through_compiler(codes, DOWN, (64, 96), tmp_path)
    assert_close(dequantize(read_gguf(done.path)[1]["blk.0.ffn_down.weight"]), expected, 2**-11)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, "would take hidden_act to be silu, not relu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8}}, "would take rope_parameters"),
        ("mistral", {"sliding_window": 16}, "would take sliding_window to be None, not 16"),
        ("gemma2", {"query_pre_attn_scalar": 8}, "query_pre_attn_scalar to be 16, not 8"),
        ("gemma2", {"layer_types": ["sliding_attention"] * 2}, "would take layer_types"),
        ("gemma", {"tie_word_embeddings": False}, "llama.cpp ties that of a 'gemma'"),
        ("qwen3", {"rope_parameters": LLAMA_3_ROPE}, "would take rope_parameters"),
        ("qwen2", {"head_dim": 16}, "have 64 features, and llama.cpp needs its hidden_size 32"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "would take scale_attn_by_inverse"),
        ("qwen3", {"attention_bias": True}, r"'model\S+bias' in .* has no place"),
        ("llama", {"vocab_size": 200, "eos_token_id": 0, "bos_token_id": 0}, "and its table 200"),
        slow("llama", {"intermediate_size": 48}, "rows of 48 are no whole blocks of 32"),
    ],
)
def test_models_that_llama_cpp_would_change(tmp_path, refuse, name, changes, cause):
    save_model(tmp_path, name, **changes)
    refuse(cause, "export", tmp_path, "-o", tmp_path / "m.gguf", "--quantize=q4_0")
    assert not list(tmp_path.glob("m.gguf*"))


@pytest.mark.parametrize(
    "kind", [*sorted({m[1] for m in MODELS.values()}), "smaug-bpe", "metaspace"]
)
def test_the_tokenizer_survives(tmp_path, kind):
    save_model(tmp_path, "llama", kind)
    done = quant_peft.export_model(tmp_path, tmp_path / "m.gguf", "gguf", quantize="none")
    original, tokenizer = make_tokenizer(kind), load_tokenizer(open_checkpoint(done.path))
    for text in TEXT, "in<tool>":
        assert tokenizer.encode(text).ids == original.encode(text)


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("gpt-2", lambda t: t["pre_tokenizer"].update(add_prefix_space=True)),
        ("gpt-2", lambda t: t["model"].update(ignore_merges=True)),
        ("gpt-2", lambda t: t.update(normalizer={"type": "Lowercase"})),
        (
            "smollm",
            lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(individual_digits=False),
        ),
        ("qwen2", lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": "a"})),
        ("pieces", lambda t: t["model"].update(byte_fallback=False)),
        ("metaspace", lambda t: t["pre_tokenizer"].update(split=True)),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path, refuse, kind, edit):
    save_model(tmp_path, "llama", kind)
    edit(content := json.loads((tmp_path / "tokenizer.json").read_text()))
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    refuse("tokens would differ", "export", tmp_path, "-o", tmp_path / "m.gguf", "--allow-inexact")


def test_pieces_that_llama_cpp_would_join(tmp_path, refuse):
    save_model(tmp_path, "mistral")
    content = json.loads((tmp_path / "tokenizer.json").read_text())
    content["model"]["merges"].remove(["▁", "in"])
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    refuse("would join tokens .*'▁', 'in'", "export", tmp_path, "-o", tmp_path / "m.gguf")


# compressed-tensors


@pytest.mark.parametrize(
    ("quantize", "table", "rules"),
    [
        ("q4_0", "none", []),
        slow("int4:group=64:asym", "int4:channel:step=f32", []),
        slow("int4:channel:step=bf16", "none", ["q_proj=none", "down_proj=q8_0"]),
    ],
)
def test_transformers_runs_the_compiled_model(wide, tmp_path, run, quantize, table, rules):
    flags = [f"--quantize={quantize}", *(f"--rule={rule}" for rule in rules)]
    flags += [] if table == "none" else [f"--table={table}"]
    output = tmp_path / "out"
    assert "int4" in run("export", wide, "--format=compressed-tensors", "-o", output, *flags)
    rules = [*rules, f"embed_tokens|lm_head={table}"]
    expected, _ = run_compiled(open_checkpoint(wide), tmp_path, quantize=quantize, rules=rules)
    assert_close(load_compressed(output)[1], expected)
    assert_close(run_compiled(open_checkpoint(output), tmp_path)[0], expected)
    assert transformers.AutoTokenizer.from_pretrained(output).chat_template


def test_the_default_is_exact_in_both_formats(tmp_path, run):
    model = save_wide_model(tmp_path)
    for flags in (
        ["-o", tmp_path / "m.gguf"],
        ["-o", tmp_path / "out", "--format=compressed-tensors"],
    ):
        assert run("export", tmp_path, *flags, "--json")["inexact"] == []
    blocks = gguf.quantize(model.get_parameter(DOWN).numpy(), Type.Q8_0)
    assert (
        read_gguf(tmp_path / "m.gguf")[1]["blk.0.ffn_down.weight"].data.tobytes()
        == blocks.tobytes()
    )
    loaded = load_compressed(tmp_path / "out")[0].get_parameter(DOWN)
    np.testing.assert_array_equal(loaded.detach(), gguf.dequantize(blocks, Type.Q8_0))


@pytest.mark.parametrize("case", ["autoawq", slow("gptqmodel-v1"), slow("autogptq-8-channel")])
def test_gptq_and_awq_are_exact_in_compressed_tensors(tmp_path, case):
    model = save_packed(tmp_path, case)
    done = quant_peft.export_model(tmp_path, tmp_path / "out", "compressed-tensors")
    assert f"{DOWN}_packed" in load_file(done.path / "model.safetensors")
    loaded, _ = load_compressed(done.path)
    for name, parameter in model.named_parameters():
        # With zero points, transformers multiplies in the type of the scales.
        expected = parameter if case == "autogptq-8-channel" else parameter.half().float()
        assert torch.equal(loaded.get_parameter(name), expected), name
    assert_same_weights(read_checkpoint(open_checkpoint(done.path)), model)


def test_zero_points_with_several_schemes_are_refused(wide, tmp_path):
    options = {"quantize": "int4:group=32:asym", "rules": ["down_proj=q8_0"]}
    with pytest.raises(InexactExportError, match="misreads zero points"):
        quant_peft.export_model(wide, tmp_path / "out", "compressed-tensors", **options)


@pytest.mark.full
def test_a_tied_table_keeps_its_values(tmp_path):
    save_model(tmp_path, "qwen3")
    done = quant_peft.export_model(tmp_path, tmp_path / "out", "compressed-tensors", table="q8_0")
    assert_close(
        load_compressed(done.path)[1], compile_as(tmp_path, tmp_path, "q8_0", quantize="q8_0")
    )


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        slow("int4:group=32", "divides by its scales"),
        ("q4_1", "not 4-bit integers, so the values are written as f32"),
        slow("int4:group=40:step=f16", "rows of 64 are no whole groups of 40"),
        slow("nf4", "not evenly spaced"),
    ],
)
def test_schemes_that_compressed_tensors_lacks(wide, tmp_path, run, refuse, scheme, reason):
    flags = (
        "export",
        wide,
        "--format=compressed-tensors",
        f"--quantize={scheme}",
        "-o",
        tmp_path / "out",
    )
    refuse(reason, *flags)
    assert not list(tmp_path.iterdir())
    assert run(*flags, "--allow-inexact", "--json")["inexact"]
    assert_close(
        load_compressed(tmp_path / "out")[1], compile_as(wide, tmp_path, "none", quantize=scheme)
    )


# Both


@pytest.mark.full
@pytest.mark.parametrize("rule", ["lm_head=none", "embed_tokens=none", "lm_head=q4_0"])
def test_a_tied_table_needs_one_scheme(tmp_path, refuse, rule):
    save_model(tmp_path, "qwen3")
    cause = "the layers that share 'model.embed_tokens.weight' need one scheme"
    refuse(
        cause, "export", tmp_path, "-o", tmp_path / "m.gguf", "--quantize=q4_0", f"--rule={rule}"
    )


def test_a_slow_method_is_not_run_for_a_scheme_that_cannot_be_exact(wide, tmp_path, refuse):
    flags = "--method=gptq", f"--calibration={tmp_path / 'never read'}", "--table=int8"
    refuse("cannot be exact: .*int8", "export", wide, "-o", tmp_path / "m.gguf", *flags)


def test_bad_arguments(wide, tmp_path, refuse):
    output, compressed = tmp_path / "m.gguf", "--format=compressed-tensors"
    refuse("give a --format", "export", wide, "-o", tmp_path / "out")
    refuse("not a regular file", "export", wide, "--format=gguf", "-o", tmp_path)
    refuse("not a writable folder", "export", wide, "-o", tmp_path / "absent/m.gguf")
    refuse("not an empty folder", "export", wide, compressed, "-o", wide)
    refuse("q3", "export", wide, "-o", output, "--quantize=q3")
    refuse(
        "needs its float weights",
        "export",
        RECORDED / "gpt2-q4_0.gguf",
        "-o",
        output,
        "--method=mse",
    )
    refuse("c_attn' in .* is a Conv1D", "export", RECORDED / "gpt2.gguf", compressed, "-o", output)
    with pytest.raises(ValueError, match="gguf or compressed-tensors, not 'awq'"):
        quant_peft.export_model(wide, output, "awq")
    save_model(tmp_path, "mistral")
    edit_json(tmp_path / "config.json", model_type="helium")
    refuse("is a 'helium' model; GGUF is written for", "export", tmp_path, "-o", output)
    edit_json(tmp_path / "config.json", hidden_size="wide")
    refuse("cannot export .*hidden_size", "export", tmp_path, "-o", output)
    assert not output.exists()


def test_an_interrupted_export_leaves_the_older_file(wide, tmp_path, refuse, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (output := tmp_path / "m.gguf").write_text("older")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", interrupt)
    refuse("interrupted", "export", wide, "-o", output, "--quantize=none")
    assert [*tmp_path.iterdir()] == [output] and output.read_text() == "older"
