"""The cache of compiled language models."""

import dataclasses
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import command_line
import quant_peft
from command_line import edit_json
from conftest import BUILD
from quant_peft.language import Checkpoint, CompileOptions, cache
from quant_peft.language.fingerprint import fingerprint

tiny, copy, run = command_line.tiny, command_line.copy, command_line.run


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
