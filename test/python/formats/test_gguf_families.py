"""GGUF files of models with experts or recurrent layers."""


import pytest
import transformers

import quant_peft
from helpers.format_checks import TOKENS, compute_logits, own_cache  # noqa: F401
from helpers.gguf_families import FAMILIES, save_family
from helpers.llama_peer import load_peer, run_peer
from helpers.reference import assert_close
from quant_peft.language import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp chooses longrope's factors")


def export(folder, **options):
    return quant_peft.export_model(
        folder, folder / "m.gguf", "gguf", **{"quantize": "none"} | options
    )


def load_in_transformers(path):
    folder = open_checkpoint(path).folder
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_runs_each_family_and_we_read_it_back(tmp_path, name):
    expected, path = compute_logits(save_family(tmp_path, name)), export(tmp_path).path
    assert_close(run_peer(load_peer(path), TOKENS), expected, 2e-3)  # Its cache is in f16.
    assert_close(compute_logits(load_in_transformers(path)), expected, 1e-5)
