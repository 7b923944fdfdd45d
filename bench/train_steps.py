"""One step of fine-tuning, ours and PEFT's. As a script, it prints one side's peak memory."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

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
TEXT = np.random.default_rng(0).integers(0, 49152, TOKENS + 1, np.int32)
MEMORY_STEPS = 3

Step = Callable[[], float]
"""The forward and backward pass, clipping and AdamW. It returns the loss."""


def bind_ours(trainer: quant_peft.Trainer) -> Step:
    def step() -> float:
        trainer.accumulate(tokens=TEXT[:-1], targets=TEXT[1:])
        return trainer.update().loss

    return step


def load_peer(folder: Path) -> Any:
    import peft
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    return peft.get_peft_model(model, config).train()


def bind_peer(model: Any) -> Step:
    import torch

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0, fused=True)
    text = torch.from_numpy(TEXT).long()

    def step() -> float:
        logits = model(input_ids=text[None, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.squeeze(0), text[1:])
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main(path: Path) -> None:
    """A `.qpf` file is ours, and a folder the peer's."""
    if path.is_dir():
        step = bind_peer(load_peer(path))
    else:
        step = bind_ours(quant_peft.Trainer(quant_peft.load(path, THREADS)))
    losses = [step() for _ in range(MEMORY_STEPS)]
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"the loss does not fall: {losses}")
    # Unlike getrusage, this leaves out the parent's memory before exec.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(int(kibibytes) * 1024)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
