"""The `quant-peft` command."""

import contextlib
import importlib.util
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time

import pytest
import torch
import transformers

import quant_peft
from helpers import command_line
from helpers.command_line import MESSAGES, edit_json, make_tokenizer
from helpers.environment import ROOT
from quant_peft.cli import main
from quant_peft.language import (
    Checkpoint,
    CompileOptions,
    Decoder,
    LanguageModel,
    Sampling,
    default_scheme,
)
from quant_peft.support import cache

tiny, copy, run, refuse = (
    command_line.tiny,
    command_line.copy,
    command_line.run,
    command_line.refuse,
)

COMMAND = [sys.executable, "-m", "quant_peft"]
GREEDY = ["--quantize=none", "--temperature=0", "--threads=1"]


def generate_in_transformers(folder, prompt_tokens, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    text = model.generate(torch.tensor([prompt_tokens]), max_new_tokens=count, do_sample=False)
    return text[0, len(prompt_tokens) :].tolist()


# Generating


def test_a_raw_prompt_is_continued_as_in_transformers(tiny, run):
    tokenizer, prompt = make_tokenizer(), "A prompt that takes more than one prefill"
    arguments = "--model", tiny, "--raw", "--prompt", prompt, "--tokens=20", *GREEDY
    result = run("generate", *arguments, "--json")
    assert result["prompt_tokens"] == tokenizer.encode(prompt)
    assert result["tokens"] == generate_in_transformers(tiny, result["prompt_tokens"], 20)
    assert result["stop_reason"] == "tokens"
    whole = tokenizer.decode(result["prompt_tokens"] + result["tokens"], skip_special_tokens=True)
    assert run("generate", *arguments) == f"{prompt}{result['text']}\n" == f"{whole}\n"


def test_a_chat_is_answered_as_in_transformers(tiny, run):
    system, user = (message["content"] for message in MESSAGES)
    result = run("generate", tiny, "--system", system, "--prompt", user, *GREEDY, "--json")
    prompt = make_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert result["prompt_tokens"] == prompt
    assert result["tokens"] == generate_in_transformers(tiny, prompt, 129 - len(prompt))


def test_piped_input_is_the_prompt(tiny, run):
    expected = run("generate", tiny, *GREEDY, "--prompt=Grüß\ndich", "--tokens=5")
    command = [*COMMAND, "generate", tiny, *GREEDY, "--tokens=5"]
    done = subprocess.run(command, input="\ufeffGrüß\r\ndich\r\n".encode(), capture_output=True)
    assert done.stdout.decode() == expected
    assert done.stderr.endswith(b"cut off at the limit of 5 tokens; see --tokens\n")


def test_a_text_goes_on_to_the_models_last_position(tiny):
    done = LanguageModel(tiny, CompileOptions("none"), threads=1).generate("Hi", Sampling(0))
    done.finish()
    assert done.explain_cut() == "the text is cut off because the context of 128 is full"
    count = 129 - len(done.prompt_tokens)
    assert done.tokens == generate_in_transformers(tiny, done.prompt_tokens, count)


def test_the_models_own_settings_apply(tiny, run, capfd):
    settings = tiny / "generation_config.json"
    original = settings.read_text()
    try:
        edit_json(settings, repetition_penalty=1.5, max_new_tokens=30)
        result = run("generate", tiny, "--quantize=none", "--json")
        assert result["tokens"] == generate_in_transformers(tiny, result["prompt_tokens"], 30)
        edit_json(settings, num_beams=2)
        with pytest.warns(UserWarning, match="asks for num_beams"):
            LanguageModel(tiny)
    finally:
        settings.write_text(original)


def test_the_scheme_follows_the_size_of_the_model(tiny, capfd, monkeypatch):
    count = transformers.AutoModelForCausalLM.from_pretrained(tiny).num_parameters()
    capfd.readouterr()
    assert main(["compile", str(tiny), "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["options"]["quantize"] == "q6_k"
    assert re.match(rf"Scheme: q6_k, because .* has {count:,} weights, and 4 bits .*\n", err)
    monkeypatch.setattr(default_scheme, "LARGE", count)
    assert default_scheme.choose_scheme(Checkpoint(tiny), CompileOptions()).quantize == "q4_0"


@pytest.mark.parametrize("sequences", [1, pytest.param(2, marks=pytest.mark.full)])
def test_many_prompts_are_continued_as_in_transformers(tiny, sequences):
    model = LanguageModel(tiny, CompileOptions(quantize="none", sequences=sequences), threads=1)
    prompts = ["One", "x" * 122, "y" * 126, "A fourth, which waits", MESSAGES]
    done = model.generate_all(prompts, Sampling(temperature=0, repeat_penalty=0), tokens=9)
    assert [each.stop_reason for each in done] == ["tokens", *["context"] * 2, *["tokens"] * 2]
    for prompt, each in zip(prompts, done, strict=True):
        assert each.prompt_tokens == model.encode(prompt)
        assert each.tokens == generate_in_transformers(tiny, each.prompt_tokens, len(each.tokens))


def test_each_reason_to_stop(tiny, run):
    arguments = "generate", tiny, "--raw", *GREEDY, "--json"
    full = run(*arguments, "--tokens=999")
    assert full["stop_reason"] == "context"
    assert len(full["prompt_tokens"] + full["tokens"]) == 128 + 1

    stop = full["text"][6:9]
    stopped = run(*arguments, "--stop=never", f"--stop={stop}")
    assert (stopped["text"], stopped["stop_reason"]) == (full["text"].partition(stop)[0], "stop")

    settings, end = tiny / "generation_config.json", full["tokens"][5]
    original = settings.read_text()
    try:
        edit_json(settings, eos_token_id=[end])
        ended = run(*arguments)
    finally:
        settings.write_text(original)
    assert ended["stop_reason"] == "end"
    assert ended["tokens"] == full["tokens"][: full["tokens"].index(end)]


def test_the_seed_decides_the_text_in_python_as_in_the_command(tiny, run):
    model = LanguageModel(tiny, threads=1)
    fresh = [model.generate("Hi") for _ in range(2)]
    assert fresh[0].finish() != fresh[1].finish()
    assert model.generate("Hi", fresh[0].sampling).finish() == fresh[0].text
    first, again, other = (model.generate("Hi", Sampling(seed=s)).finish() for s in (1, 1, 2))
    assert first == again != other
    assert run("generate", tiny, "--raw", "--prompt=Hi", "--seed=1", "--json")["text"] == first


# Compiling and inspecting


@pytest.mark.full
def test_compile_applies_rules_and_writes_what_inspect_reads(tiny, run, tmp_path):
    output = tmp_path / "out.qpf"
    arguments = "compile", tiny, "--rule=mlp/up_proj=none", "--table=int4", "--context=40"
    arguments += "--cpu=x86-64-v3", "-o", output
    result = run(*arguments, "--json")
    assert (result["cached"], result["options"]["activations"]) == (False, "int8")
    schemes = {row["layer"].rpartition("/")[2]: row["scheme"] for row in result["report"]["layers"]}
    wanted = {"embed_tokens": "int4", "lm_head": "int4", "q_proj": "q6_k", "up_proj": "f32"}
    assert wanted.items() <= schemes.items()
    assert re.search(r"layers\.\*/mlp/up_proj .* float: rule.*\nCached", run(*arguments), re.S)
    assert list(tmp_path.iterdir()) == [output]

    described = run("inspect", output, "--json")
    assert described["weight_bytes"] == quant_peft.load(output).copy_weights().nbytes
    keys = {"name": "cache/all/0/k", "dtype": "F32", "shape": [2, -1, 32, 8]}
    assert keys | {"donor": keys["name"]} in described["functions"]["main"]["results"]
    assert re.search(r"main\n +input +tokens +I32 ", run("inspect", output))
    assert Decoder(quant_peft.load(output)).context == 40

    described = run("inspect", tiny, "--json")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    assert described["elements"] == {"F32": model.num_parameters()}
    assert result["options"] in [each["options"] for each in described["compiled"]]
    assert "mlp/up_proj=none" in run("inspect", tiny)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("test/compat/version-5*.qpf")), ids=lambda p: p.stem
)
def test_inspect_reads_every_stored_format(run, path):
    described = run("inspect", path, "--json")
    assert path.stem.startswith(f"version-{described['format_version']}")
    assert (described["gpu"] is not None) == ("cuda" in path.stem)
    assert "\nmain\n" in run("inspect", path)


def test_inspect_knows_the_format_that_the_compiler_writes(run, tiny):
    header = (ROOT / "include/quant-peft/Runtime/Format.h").read_text()
    described = run("inspect", run("compile", tiny, "--json")["path"], "--json")
    assert f" formatVersion = {described['format_version']};" in header


def test_version(capfd):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capfd.readouterr().out.startswith("quant-peft ")


# Bad input


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tokens=0"], "tokens must be positive"),
        (["--tokens=many"], "invalid int"),
        (["--temperature=nan"], "temperature"),
        (["--top-k=-1"], "top_k"),
        (["--top-p=0"], "top_p"),
        (["--min-p=2"], "min_p"),
        (["--seed=-1"], "seed"),
        (["--threads=-1"], "threads"),
        (["--stop="], "stop string"),
        (["--raw", "--system=x"], "not allowed with"),
        (["--prompt", "x" * 200], r"the prompt has 2\d\d tokens"),
        (["--prompt", "\udcff"], "UTF-8"),
        (["--context=129"], "only 128 positions"),
        (["--quantize=int5"], "invalid scheme 'int5'"),
        (["--table=int5"], "invalid scheme 'int5'"),
        (["--gpu=sm_1"], "unknown GPU 'sm_1'"),
        (["--rule=mlp"], "PATTERN=SCHEME"),
        (["--activations=f16"], "cuda"),
        (["--revision=main"], "is a folder"),
    ],
)
def test_bad_flags(tiny, refuse, flags, cause):
    refuse(cause, "generate", tiny, *flags)
    assert not list(cache.cache_folder().glob("*.partial"))


def test_bad_paths(tiny, tmp_path, refuse):
    refuse("required", "generate")
    refuse("neither a folder nor a model", "generate", tmp_path / "absent")
    refuse("is a file", "generate", tiny / "config.json")
    refuse("has no config.json", "compile", tmp_path)
    refuse("not a regular file", "compile", tiny, "-o", tmp_path)
    refuse("not a writable folder", "compile", tiny, "-o", tmp_path / "absent/out.qpf")
    refuse("not a .qpf file", "inspect", tiny / "config.json")
    refuse("No such file", "inspect", tmp_path / "absent.qpf")
    whole, path = (ROOT / "test/compat/version-5.qpf").read_bytes(), tmp_path / "bad.qpf"
    for cause, content in {
        "truncated": whole[:-1],
        "is truncated": whole[:20],
        "version 99": whole[:8] + b"\x63" + whole[9:],
        "version 4.*compile it again": whole[:8] + b"\x04" + whole[9:],
        "manifest is malformed": whole.replace(b'"functions"', b'"functionz"'),
    }.items():
        path.write_bytes(content)
        refuse(cause, "inspect", path)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", b"{", "config.json is not JSON"),
        ("config.json", b"[1]", "JSON object"),
        ("config.json", b"\xff", "not UTF-8"),
        ("config.json", {"model_type": "novel"}, "'novel', which transformers does not define"),
        ("config.json", {"hidden_size": "wide"}, "a 'llama' model: .*hidden_size"),
        ("config.json", {"hidden_size": 64}, r"F32\[\d+, 32\], but config.json calls for"),
        ("config.json", {"num_hidden_layers": 2}, "has no tensor 'model.layers.1"),
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantized already"),
        ("config.json", {"model_type": "bert"}, "an encoder, .*compile it with quant_peft.compile"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "cannot read .*tokenizer.json"),
        ("model-00001*", None, "lists 'model-00001.*not a file"),
        ("model-00001*", b"version https://git-lfs", "not a valid safetensors file"),
        ("*.index.json", {"weight_map": {"a": "../other/config.json"}}, "cannot find the weights"),
    ],
)
def test_bad_files(copy, refuse, file, content, cause):
    (path,) = copy.glob(file)
    if isinstance(content, dict):
        edit_json(path, **content)
    elif content:
        path.write_bytes(content)
    else:
        path.unlink()
    refuse(cause, "generate", copy)


def test_no_output_is_an_input(copy, tmp_path, refuse):
    (tmp_path / "link").symlink_to(next(copy.glob("*.safetensors")))
    (text := tmp_path / "text").write_text("Some text.")
    for output in tmp_path / "link", copy / "../copy/config.json", copy / "tokenizer.json":
        refuse("would destroy the input", "compile", copy, "-o", output)
        refuse("would destroy the input", "eval", copy, "--text", text, "--report", output)
    refuse("would destroy the input", "compile", copy, "--rules", text, "-o", text)
    refuse("would destroy the input", "eval", copy, "--text", text, "--report", text)


def test_a_failure_of_the_compiler_leaves_the_older_output_whole(tiny, tmp_path, refuse):
    output = tmp_path / "out.qpf"
    output.write_text("older")
    refuse("rule.*absent", "compile", tiny, "--rule=absent=int8", "-o", output)
    assert output.read_text() == "older"


def test_no_pickle_is_read_and_no_code_is_run(copy, refuse):
    (copy / "custom.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(copy / "config.json", auto_map=classes, attention_bias=True)
    refuse("no tensor .*q_proj.bias", "compile", copy)  # It got as far as transformers' own Llama.
    edit_json(copy / "config.json", model_type="custom")
    refuse(r"'custom'.*\(auto_map\) is never run", "compile", copy)
    assert not (copy / "ran").exists()

    (copy / "model.safetensors.index.json").rename(copy / "pytorch_model.bin")
    refuse("pytorch_model.bin are never read", "compile", copy)


def test_a_missing_extra_says_what_to_install(tiny, refuse, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    refuse(r"pip install 'quant-peft\[hub\]'", "generate", tiny)


def test_a_closed_pipe(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "inspect", tiny], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"error: the output was closed\n")


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.full
def test_progress_on_a_terminal_and_an_interruption(copy, tmp_path, interruption):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 250))
    with subprocess.Popen(
        [*COMMAND, "compile", copy, "-o", tmp_path / "out.qpf"],
        stderr=terminal,
        # A shell ignores Ctrl-C for its background jobs, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        shown = b""
        while b"Compiling" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(interruption)
        with contextlib.suppress(OSError):  # The way a terminal ends.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert process.returncode == 1
    assert shown.endswith(b"error: interrupted\r\n") and b"Traceback" not in shown
    assert list(tmp_path.iterdir()) == [copy] and not list(cache.cache_folder().glob("*.partial"))


def test_an_interruption_inside_a_finalizer_is_not_lost(tiny, refuse, monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def run_slowly(args):
        Interrupted()
        time.sleep(30)

    monkeypatch.setattr("quant_peft.cli.inspect_command.run", run_slowly)
    refuse("interrupted", "inspect", tiny)


# The manual


@pytest.mark.full
def test_the_examples_in_the_manual(tiny, tmp_path):
    examples = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/generate.md").read_text(), re.S)
    assert {language for language, _ in examples} == {"sh", "python"}
    preamble = f'set -e; quant-peft() {{ "{sys.executable}" -m quant_peft "$@"; }}\n'
    for language, code in examples:
        command = (
            ["bash", "-c", preamble + code] if language == "sh" else [sys.executable, "-c", code]
        )
        assert subprocess.check_output(command, cwd=tmp_path).strip()


@pytest.mark.full
def test_a_real_chat_has_the_tokens_of_transformers():
    model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.checkpoint.folder)
    for messages in MESSAGES, MESSAGES[1:]:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert model.encode(messages) == expected["input_ids"]


FRUITS = "apple, banana, cherry, grape, lemon, mango, orange, peach, pear, plum, kiwi, melon, "
FRUITS += "lime, fig, papaya, apricot"


@pytest.mark.full
def test_a_real_model_is_usable_with_default_settings(run):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = f"Repeat this list exactly: {FRUITS}"
    result = run("generate", name, "--prompt", prompt, "--temperature=0", "--json")
    assert all(fruit in result["text"].lower() for fruit in FRUITS.split(", "))
    result = run("generate", name, "--prompt=What is gravity?", "--seed=0", "--json")
    assert result["stop_reason"] == "end" and len(result["tokens"]) > 64
