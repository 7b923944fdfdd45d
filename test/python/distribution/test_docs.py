"""The manual's examples. Those of generate.md are in test_command.py."""

import os
import re
import subprocess
import sys

import pytest

from helpers.environment import BUILD, LLVM, ROOT


def read_examples(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    examples = re.findall(rf"```{language}\n(.*?)```", text, re.S)
    assert examples
    return "\n".join(examples)


@pytest.mark.parametrize(
    ("page", "file"),
    [
        ("python.md", "model.qpf"),
        ("pytorch.md", "mlp.qpf"),
        pytest.param("frameworks.md", "tuned.qpf", marks=pytest.mark.full),
    ],
)
def test_python_examples(page, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(read_examples(page, "python"), {})
    assert (tmp_path / file).exists()


@pytest.mark.full
def test_library_examples(tmp_path):
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    tools = {"PATH": f"{LLVM}/bin:{os.environ['PATH']}", "CC": "clang", "CXX": "clang++"}
    done = subprocess.run(
        ["bash", "-ec", read_examples("library.md", "sh")],
        cwd=tmp_path,
        env=os.environ | tools,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "tensor<2x2xi4>" in done.stdout and done.stdout.endswith("11\n-26\n")


def run_worked_example(heading, folder):
    """Returns what the last of its blocks prints."""
    sections = (ROOT / "docs/examples.md").read_text(encoding="utf-8").split("\n## ")
    (section,) = (each for each in sections if each.startswith(heading))
    preamble = f'set -e; quant-peft() {{ "{sys.executable}" -m quant_peft "$@"; }}\n'
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", section, re.S):
        command = (
            ["bash", "-c", preamble + code] if language == "sh" else [sys.executable, "-c", code]
        )
        printed = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    return printed


@pytest.mark.full
def test_distilbert_learns_to_classify(tmp_path):
    right = re.search(r"(\d+) of 36 right", run_worked_example("A classifier", tmp_path))
    assert int(right[1]) >= 33 and (tmp_path / "topics/adapter_config.json").exists()


@pytest.mark.full
def test_smollm2_answers_in_llama_cpp(tmp_path):
    answers = run_worked_example("A language model", tmp_path).split()
    assert answers == ["2031/07/14", "1947/11/03", "2024/02/28"]
