"""Compiles a Hugging Face language model to int4, and streams text from it."""

import argparse
import hashlib
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import quant_peft
from decoder import Decoder
from quant_peft._paths import find_built

CONTEXT_STEP = 128
"""The cache's length is rounded up to this, so that most prompts share a compiled file."""
TOP_K = 40
TABLE_LAYERS = "wte|embed_tokens|lm_head"
"""The vocabulary table suffers most from rounding: at 4 bits, GPT-2 only repeats itself."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="utils/run",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", required=True, help="a name on the hub, or a folder")
    parser.add_argument(
        "--prompt", default="Once upon a time", help="the text to continue or answer"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument("--quantize", default="q4_0", help="a scheme, or none")
    parser.add_argument("--table", default="int8", help="the scheme of the vocabulary table")
    parser.add_argument(
        "--rule",
        action="append",
        default=[],
        metavar="PATTERN=SCHEME",
        help="the scheme of some layers",
    )
    parser.add_argument(
        "--activations",
        choices=["float", "int8", "f16", "bf16"],
        help="the arithmetic of quantized layers; None is int8 on a CPU and float on a GPU",
    )
    parser.add_argument("--gpu", choices=["sm_80", "sm_90a"], help="run on such a GPU")
    parser.add_argument(
        "--temperature", type=float, default=0.7, help="0 takes the likeliest token"
    )
    parser.add_argument(
        "--repeat-penalty",
        type=float,
        default=0.5,
        help="taken from a token's logit for each time that it was generated",
    )
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    parser.add_argument("--threads", type=int, default=0, help="0 uses every CPU")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    args = parser.parse_args()
    args.activations = args.activations or ("float" if args.gpu else "int8")
    if args.tokens < 1 or not args.temperature >= 0 or args.seed < 0:
        parser.error("--tokens must be positive, and --temperature and --seed not negative")
    return args


def find_checkpoint(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).resolve()
    wanted = [
        "config.json",
        "generation_config.json",
        "model*.safetensors",
        "tokenizer*.json",
        "*.jinja",
    ]
    return Path(snapshot_download(name, allow_patterns=wanted))


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def apply_chat_template(folder: Path, prompt: str) -> str | None:
    """The prompt as a user's turn, if the model has a template for that."""
    settings, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
    if not isinstance(template, str):
        return None
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    special = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in settings.items()
        if key.endswith("_token")
    }
    messages = [{"role": "user", "content": prompt}]
    return environment.from_string(template).render(
        messages=messages, add_generation_prompt=True, **special
    )


def compile_checkpoint(folder: Path, context: int, args: argparse.Namespace) -> Path:
    """The compiled model, which is kept in build/models until one of its inputs changes."""
    examples = Path(__file__).resolve().parent
    compiler = find_built("bin/quant-peft-compile")
    inputs = [*folder.iterdir(), *examples.glob("*.py"), compiler]
    stamps = sorted((str(path), path.stat().st_mtime_ns) for path in inputs)
    rules = args.rule if args.quantize == "none" else [*args.rule, f"{TABLE_LAYERS}={args.table}"]
    key = repr((stamps, context, args.quantize, rules, args.activations, args.gpu))
    output = compiler.parents[1] / "models" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.qpf"
    if output.exists():
        return output

    # Importing JAX takes a while, and only compiling needs it.
    from checkpoint import export_checkpoint, weight_files

    output.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        models = export_checkpoint(folder, context, Path(scratch))
        started = time.perf_counter()
        quant_peft.compile_files(
            models,
            output,
            weights=weight_files(folder),
            quantize=args.quantize,
            rules=rules,
            activations=args.activations if rules else "float",
            flags=["--target=cuda", f"--gpu={args.gpu}"] if args.gpu else [],
            verbose=True,
        )
    print(f"Compiled in {time.perf_counter() - started:.1f} s\n")
    return output


def sample(logits: NDArray[np.float32], temperature: float, random: np.random.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    count = min(TOP_K, len(logits))
    best = np.argpartition(logits, -count)[-count:]
    return int(best[np.argmax(logits[best] / temperature + random.gumbel(size=count))])


def generate(args: argparse.Namespace) -> None:
    folder = find_checkpoint(args.model)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    chat = None if args.raw else apply_chat_template(folder, args.prompt)
    prompt = tokenizer.encode(chat or args.prompt, add_special_tokens=chat is None).ids
    if not prompt:
        raise ValueError("the prompt is empty")
    settings = read_json(folder / "config.json") | read_json(folder / "generation_config.json")
    stop_tokens = np.ravel(settings.get("eos_token_id", [])).tolist()

    context = -(-(len(prompt) + args.tokens) // CONTEXT_STEP) * CONTEXT_STEP
    decoder = Decoder(quant_peft.load(compile_checkpoint(folder, context, args), args.threads))
    print(args.prompt, end="\n\n" if chat else "", flush=True)
    stream, random = DecodeStream(skip_special_tokens=True), np.random.default_rng(args.seed)
    started = time.perf_counter()
    logits = decoder.feed(prompt)
    prefilled = time.perf_counter()
    repeats = np.zeros_like(logits)
    for _ in range(args.tokens):
        token = sample(logits - args.repeat_penalty * repeats, args.temperature, random)
        if token in stop_tokens:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        logits = decoder.feed([token])
        repeats[token] += 1
    finished = time.perf_counter()
    print("\n")
    for phase, count, seconds in (
        ("Prompt", len(prompt), prefilled - started),
        ("Generated", decoder.position - len(prompt), finished - prefilled),
    ):
        print(f"{phase}: {count} tokens, {count / seconds:.1f} tokens per second")


if __name__ == "__main__":
    try:
        generate(parse_arguments())
    except (quant_peft.Error, OSError, ValueError) as error:
        sys.exit(f"error: {str(error).removeprefix('error: ')}")
