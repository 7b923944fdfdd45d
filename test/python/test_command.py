"""The `quant-peft` command, and the parts of quant_peft.language that it presents."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import termios
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import quant_peft
from conftest import BUILD, ROOT
from quant_peft.cli import main
from quant_peft.language import Checkpoint, CompileOptions, LanguageModel, Sampling, cache
from quant_peft.language.chat import render_chat
from quant_peft.language.fingerprint import fingerprint
from quant_peft.language.sampling import Sampler
from quant_peft.language.text import TextStream, load_tokenizer

COMMAND = [sys.executable, "-m", "quant_peft"]
GREEDY = ["--quantize=none", "--temperature=0", "--repeat-penalty=0", "--threads=1"]
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
MESSAGES = [
    {"role": "system", "content": "Be <brief>."},
    {"role": "user", "content": "Grüß 'dich'"},
]


def make_tokenizer():
    """A token for each character, with spaces and unknown bytes as SentencePiece has them."""
    pieces = ["<s>", "</s>", "▁", *(chr(code) for code in range(33, 127))]
    pieces += [f"<0x{byte:02X}>" for byte in sorted(set("üß\n".encode()))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    decoders = tokenizers.decoders
    core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A sharded Llama. All tests share its folder and one cache."""
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), make_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=1,
        max_position_embeddings=128,
        initializer_range=0.3,
        eos_token_id=None,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="30KB")
    tokenizer.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_PEFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(ROOT / "python"), prepend=os.pathsep)
        yield folder


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture
def run(capfd):
    """Runs the command in this process, and returns what it prints, parsed if it is JSON."""

    def run_command(*arguments):
        capfd.readouterr()
        status, (out, err) = main([str(each) for each in arguments]), capfd.readouterr()
        assert status == 0, err
        return json.loads(out) if "--json" in arguments else out

    return run_command


@pytest.fixture
def refuse(capfd):
    def expect_failure(cause, *arguments):
        capfd.readouterr()
        status, (out, err) = main([str(each) for each in arguments]), capfd.readouterr()
        assert (status, out) == (1, "")
        assert re.fullmatch(f"error: .*{cause}.*\n", err), err

    return expect_failure


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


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
    assert result["tokens"] == generate_in_transformers(tiny, prompt, 64)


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
    first, again, other = (model.generate("Hi", Sampling(seed=s)).finish() for s in (1, 1, 2))
    assert first == again != other
    assert run("generate", tiny, "--raw", "--prompt=Hi", "--seed=1", "--json")["text"] == first


@pytest.mark.parametrize(
    ("stop", "pieces", "held"),
    [
        ([], [" ", "a", "a", "b", "", "ü"], ""),
        (["ab"], [" ", "", "a", ""], ""),
        (["aaa", "üx"], [" ", "", "", "aab", "", ""], "ü"),
    ],
)
def test_text_is_held_back_only_while_it_is_uncertain(tiny, stop, pieces, held):
    tokenizer = load_tokenizer(Checkpoint(tiny))
    before = tokenizer.encode("x").ids
    stream = TextStream(tokenizer, stop, before)
    tokens = tokenizer.encode("x aabü").ids[len(before) :]
    assert [stream.add(token) for token in tokens if not stream.has_stopped] == pieces
    assert stream.get_rest() == held


def test_stray_bytes_neither_fail_nor_spoil_their_neighbours(tiny):
    tokenizer = load_tokenizer(Checkpoint(tiny))
    stream = TextStream(tokenizer, [], tokenizer.encode("ü").ids)
    pieces = [stream.add(tokenizer.token_to_id(t)) for t in ("<0xBC>", "a", "<0xC3>")]
    assert [*pieces, stream.get_rest()] == ["", "\ufffda", "", "\ufffd"]


@pytest.mark.parametrize("top_k", [0, 1, 12, 999])
@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0), (0.8, 0), (1, 0.1), (0.9, 0.3), (0.01, 1)])
def test_sampling_keeps_the_tokens_that_transformers_keeps(top_k, top_p, min_p):
    logits = np.random.default_rng(0).standard_normal(200, np.float32)
    expected = torch.tensor(logits[None])
    for warper in (
        transformers.TemperatureLogitsWarper(0.6),
        transformers.TopKLogitsWarper(top_k or 200),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    tokens, scores = Sampler(Sampling(0.6, top_k, top_p, min_p)).find_candidates(logits)
    shares = np.zeros(200)
    shares[tokens] = np.exp(scores) / np.exp(scores).sum()
    np.testing.assert_allclose(shares, expected.softmax(-1)[0], rtol=1e-4)


def test_draws_follow_the_probabilities_and_the_penalty():
    shares = np.array([0.6, 0.3, 0.1], np.float32)
    sampler = Sampler(Sampling(temperature=1, repeat_penalty=0))
    draws = [sampler.choose(np.log(shares)) for _ in range(3000)]
    np.testing.assert_allclose(np.bincount(draws) / 3000, shares, atol=0.03)

    sampler = Sampler(Sampling(temperature=0, repeat_penalty=0.5))
    assert [sampler.choose(np.float32([1.2, 0])) for _ in range(5)] == [0, 0, 0, 1, 0]
    with pytest.raises(quant_peft.Error, match="not finite"):
        sampler.choose(np.float32([1, np.nan]))


# Chat templates


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }}{{ messages[1] | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "  {% generation %}{{ m.content }}{% endgeneration %}\n{% break %}{% endfor %}\n",
        "{{ strftime_now('%%') }} {{ tools is none }} {{ pad_token is defined }} {{ eos_token }}",
        "{% set n = namespace(k=0) %}{% for m in messages %}{% set n.k = n.k + 1 %}{% endfor %}"
        "{{ n.k }}",
        {"tool_use": "other", "default": CHAT},
    ],
)
@pytest.mark.parametrize("in_own_file", [True, False])
def test_templates_render_as_in_transformers(copy, template, in_own_file):
    (copy / "chat_template.jinja").unlink()
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(copy, save_jinja_files=in_own_file)
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert render_chat(Checkpoint(copy), MESSAGES) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "chat template"),
        ("", "has no chat template"),
    ],
)
def test_a_template_that_fails(copy, refuse, template, cause):
    (copy / "chat_template.jinja").write_text(template)
    refuse(cause, "generate", copy, "--system=x")


# Compiling and inspecting


def test_compile_applies_rules_and_writes_what_inspect_reads(tiny, run, tmp_path):
    output = tmp_path / "out.qpf"
    arguments = "compile", tiny, "--rule=mlp/up_proj=none", "--table=int4", "--context=40"
    arguments += "--cpu=x86-64-v3", "-o", output
    result = run(*arguments, "--json")
    assert (result["cached"], result["options"]["activations"]) == (False, "int8")
    schemes = {row["layer"].rpartition("/")[2]: row["scheme"] for row in result["report"]["layers"]}
    wanted = {"embed_tokens": "int4", "lm_head": "int4", "q_proj": "q4_0", "up_proj": "f32"}
    assert wanted.items() <= schemes.items()
    assert re.search(r"layers\.\*/mlp/up_proj .* float: rule.*\nCached", run(*arguments), re.S)
    assert list(tmp_path.iterdir()) == [output]

    described = run("inspect", output, "--json")
    assert described["weight_bytes"] == quant_peft.load(output).copy_weights().nbytes
    assert {"name": "cache/0/k", "dtype": "F32", "shape": [2, 40, 8], "donor": "cache/0/k"} in (
        described["functions"]["decode"]["results"]
    )
    assert re.search(r"prefill\n +input +tokens +I32 +40\n", run("inspect", output))

    described = run("inspect", tiny, "--json")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    assert described["elements"] == {"F32": model.num_parameters()}
    assert result["options"] in [each["options"] for each in described["compiled"]]
    assert "mlp/up_proj=none" in run("inspect", tiny)


@pytest.mark.parametrize("path", sorted(ROOT.glob("test/compat/*.qpf")), ids=lambda p: p.stem)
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


# The cache


def test_the_key_covers_whatever_changes_the_result(copy, tmp_path, monkeypatch):
    def key(context=128, **options):
        return fingerprint(Checkpoint(copy), CompileOptions(**options), context)

    assert key() == key(activations="int8", cpu="host", rules=[])
    keys = [key(), key(256), key(quantize="int4"), key(table="q4_0"), key(rules=["a=none"])]
    keys += [key(activations="float"), key(gpu="sm_80"), key(gpu="sm_90a"), key(cpu="x86-64")]

    edit_json(copy / "config.json", rms_norm_eps=0.1)
    keys.append(key())
    shard = Checkpoint(copy).weight_files[-1]
    before = shard.stat()
    time.sleep(0.02)  # The clock of file times is coarse.
    shard.write_bytes(shard.read_bytes()[:-1] + b"\0")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    keys.append(key())
    (tmp_path / "bin").mkdir()
    shutil.copy(BUILD / "bin/quant-peft-compile", tmp_path / "bin")
    monkeypatch.setenv("QUANT_PEFT_BUILD", str(tmp_path))
    keys.append(key())
    (tmp_path / "__init__.py").write_text("# Other sources.")
    monkeypatch.setattr(quant_peft, "__file__", str(tmp_path / "__init__.py"))
    keys.append(key())
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0")
    keys.append(key())
    monkeypatch.setattr("quant_peft.language.fingerprint._describe_host", lambda: ["flags: sse"])
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_a_damaged_model_is_compiled_again(tiny, run):
    expected = run("generate", tiny)
    with open(run("compile", tiny, "--json")["path"], "r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"damage")
    assert run("generate", tiny) == expected


def write_entry(path):
    path.write_bytes(b"model")
    return {"answer": 42}


@pytest.mark.parametrize("suffix", [".qpf", ".json"])
@pytest.mark.parametrize(
    "damage", [None, lambda old: old[:3], lambda old: old.replace(b"42", b"43").replace(b"l", b"x")]
)
def test_a_damaged_entry_is_written_again(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setenv("QUANT_PEFT_CACHE", str(tmp_path))
    first = cache.find_or_fill("key", write_entry)
    assert cache.find_or_fill("key", write_entry) == dataclasses.replace(first, was_cached=True)
    path = tmp_path / "models" / f"key{suffix}"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert cache.find_or_fill("key", write_entry) == first
    assert not first.was_cached and first.path.read_bytes() == b"model"


def test_two_processes_fill_an_entry_once(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("QUANT_PEFT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = "from quant_peft.language.cache import *; print(find_or_fill('key', None).was_cached)"
    with ThreadPoolExecutor() as pool:
        others = []

        def write_while_another_waits(path):
            path.write_bytes(b"half")
            others.append(pool.submit(subprocess.check_output, [sys.executable, "-c", code]))
            inode = (tmp_path / "quant-peft/models/key.lock").stat().st_ino
            while not others[0].done():
                with open("/proc/locks") as locks:
                    if re.search(rf"-> FLOCK.*:{inode} ", locks.read()):
                        break
                time.sleep(0.02)
            return write_entry(path)

        assert cache.find_or_fill("key", write_while_another_waits).path.read_bytes() == b"model"
        assert others[0].result() == b"True\n"


def test_a_cached_hub_model_needs_neither_torch_nor_a_connection(tiny, tmp_path, run):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    (repository / "snapshots").mkdir(parents=True)
    (repository / "snapshots" / commit).symlink_to(tiny)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    code = """if True:
        import os, sys
        network = "socket.getaddrinfo", "socket.connect"
        sys.addaudithook(lambda event, _: event in network and os._exit(7))
        from quant_peft.cli import main
        assert main(["generate", "someone/tiny"]) == 0
        assert not {"torch", "transformers", "jax"} & sys.modules.keys()"""
    expected = run("generate", tiny)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, expected), done.stderr
    assert re.fullmatch(rb"Prompt: .* per second\nGenerated: 64 .* per second\n", done.stderr)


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
    whole, path = (ROOT / "test/compat/version-3.qpf").read_bytes(), tmp_path / "bad.qpf"
    for cause, content in {
        "truncated": whole[:-1],
        "is truncated": whole[:20],
        "version 99": whole[:8] + b"\x63" + whole[9:],
        "damaged": whole.replace(b'"functions"', b'"functionz"'),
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
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "cannot read .*tokenizer.json"),
        ("model-00001*", None, "lists 'model-00001.*not a file"),
        ("model-00001*", b"version https://git-lfs", "not a whole safetensors file"),
        ("*.index.json", {"weight_map": {"a": "../copy/config.json"}}, "not a file in"),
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
        while b" 0/" not in shown:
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
