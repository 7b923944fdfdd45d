"""One step of fine-tuning, ours and PEFT's. As a script, it measures one side on its own."""

import argparse
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import quant_peft
from timing import THREADS

TOKENS, RANK, ALPHA, LEARNING_RATE, CLIP = 256, 8, 16, 2e-4, 1.0
RECIPE = quant_peft.Recipe(
    rank=RANK,
    alpha=ALPHA,
    context=TOKENS,
    learning_rate=LEARNING_RATE,
    schedule="constant",
    clip=CLIP,
)

Step = Callable[[NDArray[np.int32]], float]
"""The forward and backward pass over some tokens, clipping and AdamW. It returns the loss."""


def bind_ours(trainer: quant_peft.Trainer) -> Step:
    def step(text: NDArray[np.int32]) -> float:
        positions = np.arange(len(text) - 1, dtype=np.int32)
        trainer.accumulate(tokens=text[:-1], positions=positions, targets=text[1:])
        return trainer.update().loss

    return step


def load_peer(folder: Path, recompute: bool = False) -> Any:
    import peft
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if recompute:
        model.activation_checkpointing_enable()
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    return peft.get_peft_model(model, config).train()


def bind_peer(model: Any) -> Step:
    import torch

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0, fused=True)

    def step(tokens: NDArray[np.int32]) -> float:
        text = torch.from_numpy(tokens).long()
        logits = model(input_ids=text[None, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.squeeze(0), text[1:])
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path, help="our .qpf file, or the peer's folder")
    parser.add_argument("text", type=Path, help="a .npy file with the tokens of one window")
    parser.add_argument("steps", type=int)
    parser.add_argument("--recompute", action="store_true", help="for the peer")
    args = parser.parse_args()
    if args.model.is_dir():
        step = bind_peer(load_peer(args.model, args.recompute))
    else:
        step = bind_ours(quant_peft.Trainer(quant_peft.load(args.model, THREADS)))
    text, losses, seconds = np.load(args.text), [], []
    for _ in range(args.steps):
        started = time.perf_counter()
        losses.append(step(text))
        seconds.append(time.perf_counter() - started)
    # Unlike getrusage, this leaves out the parent's memory before exec.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    megabytes, rate = int(kibibytes) * 1024 / 1e6, (len(text) - 1) / min(seconds)
    print(json.dumps({"megabytes": megabytes, "rate": rate, "losses": losses}))


if __name__ == "__main__":
    main()
