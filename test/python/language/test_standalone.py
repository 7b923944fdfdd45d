"""One compiled file is all that generating needs, from Python and from C."""

import json
import subprocess
import sys

import pytest
import torch

from helpers import command_line
from helpers.command_line import MESSAGES, edit_json
from helpers.engine_models import load_reference
from helpers.environment import BUILD, LLVM, ROOT
from quant_peft.cli import main

tiny, copy = command_line.tiny, command_line.copy
run, refuse = command_line.run, command_line.refuse


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("standalone") / "model.qpf"
    assert main(["compile", str(tiny), "--quantize=none", "--context=100", "-o", str(path)]) == 0
    return path


def continue_greedily(folder, prompt, count):
    done = load_reference(folder).generate(torch.tensor([prompt]), max_new_tokens=count)
    return done[0, len(prompt) :].tolist()


def test_it_needs_neither_pytorch_nor_its_checkpoint(copy, run, tmp_path):
    tokenizer = command_line.make_tokenizer()
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    edit_json(copy / "generation_config.json", do_sample=False, repetition_penalty=1.5)
    expected = continue_greedily(copy, prompt, 9)
    end = next(token for token in reversed(expected) if expected.count(token) == 1)
    edit_json(copy / "generation_config.json", eos_token_id=end)
    run("compile", copy, "--quantize=none", "-o", path := tmp_path / "model.qpf")
    assert str(tmp_path).encode() not in path.read_bytes()
    copy.rename(tmp_path / "gone")
    code = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "huggingface_hub", "peft"]))
        from quant_peft.cli import main
        flags = ["--system", {MESSAGES[0]["content"]!r}, "--prompt", {MESSAGES[1]["content"]!r}]
        sys.exit(main(["generate", {str(path)!r}, *flags, "--json"]))
    """
    result = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert (result["prompt_tokens"], result["stop_reason"]) == (prompt, "end")
    assert result["tokens"] == expected[: expected.index(end)]


def test_what_a_file_cannot_do_is_refused(file, refuse, tmp_path):
    refuse("compiled already, so 'quantize' cannot be applied", "generate", file, "--quantize=q8_0")
    refuse("the model has only 100 positions", "generate", file, "--context=101")
    refuse("holds no tokenizer; write one", "generate", ROOT / "test/compat/version-5.qpf")
    (cut := tmp_path / "cut.qpf").write_bytes(file.read_bytes()[:-9])
    refuse("cut.qpf", "generate", cut)
    refuse("missing.qpf", "generate", tmp_path / "missing.qpf")


def test_the_c_example_generates(tiny, file, tmp_path):
    program, libraries = tmp_path / "generate", BUILD / "lib"
    flags = [f"-I{ROOT}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lQuantPeftRuntime"]
    source = ROOT / "examples/host/generate.c"
    subprocess.run(
        [LLVM / "bin/clang", "-Wall", "-Werror", source, *flags, "-o", program], check=True
    )
    printed = subprocess.check_output([program, file, "7", "0", "40", "7"])
    assert list(map(int, printed.split())) == continue_greedily(tiny, [0, 40, 7], 7)
    for arguments, cause in (
        ((file, "7", "999"), "token 999 is outside"),
        ((file, "7", *["1"] * 101), "101 tokens, and the context 100"),
        ((ROOT / "test/compat/version-5.qpf", "7", "1"), "no language model"),
    ):
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == 1 and cause in done.stderr
