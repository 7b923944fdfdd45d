"""Asks transformers what a model's files mean. Importing it takes seconds, so that waits."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quant_peft.errors import Error
from quant_peft.support.files import read_json, read_text
from quant_peft.support.progress import hiding_downloads

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SIDE_FILES = "*.json", "*.jinja", "*.model", "*.tiktoken", "vocab.txt", "merges.txt"
SIDE_PATTERNS = [*_SIDE_FILES, "additional_chat_templates/*.jinja"]
"""All that may describe a model besides its weights. None of it is code or a pickle."""
AUTOGPTQ_PATTERN = "gptq_model*.safetensors"
"""AutoGPTQ puts the bits and the group size into the name, where transformers does not look."""
_EDITABLE = "config.json", "index.json", "tokenizer.json", "tokens.json", "map.json", ".jinja"


def list_side_files(folder: Path) -> list[Path]:
    found = (path for pattern in SIDE_PATTERNS for path in folder.glob(pattern))
    return sorted(filter(Path.is_file, found))


@contextlib.contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """A folder of the same files. transformers refuses the mark that an editor may add."""
    with tempfile.TemporaryDirectory() as scratch:
        for path in *list_side_files(folder), *folder.glob("*.safetensors"):
            twin = scratch / path.relative_to(folder)
            twin.parent.mkdir(exist_ok=True)
            if path.name.endswith(_EDITABLE):
                twin.write_text(read_text(path) or "", encoding="utf-8")
            else:
                twin.symlink_to(path)
        yield Path(scratch)


def open_tokenizer(folder: Path, name: str) -> "PreTrainedTokenizerBase":
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    read_json(folder / "tokenizer_config.json")  # For its message.
    with _without_byte_order_marks(folder) as clean:
        try:
            config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
        except Exception:  # A tokenizer can do without, and compiling says what is wrong.
            config = PreTrainedConfig()
        config.name_or_path = name  # Some models get their class of tokenizer by their name.
        try:
            tokenizer = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
        except Exception as error:  # The libraries raise nothing more specific.
            if (folder / "tokenizer.json").exists():
                cause = f"{type(error).__name__}: {error}".replace(str(clean), str(folder))
                raise Error(f"cannot read {folder / 'tokenizer.json'}: {cause}") from error
            tokenizer = None
    # Without a vocabulary, transformers makes up an empty one.
    files = ["tokenizer.json", *getattr(tokenizer, "vocab_files_names", {}).values()]
    if tokenizer is None or not any((folder / file).is_file() for file in files):
        raise Error(f"{name} has no tokenizer.json, nor other files that give a tokenizer")
    return tokenizer


def _describe_tokenizer(folder: Path, name: str) -> dict[str, Any]:
    """A model without one can still be compiled, so a failure is part of the answer."""
    try:
        tokenizer = open_tokenizer(folder, name)
        if not tokenizer.is_fast:
            kind = type(tokenizer).__name__
            raise Error(f"{name} has a {kind}, which the tokenizers library cannot run")
    except Error as error:
        return {"tokenizer_problem": str(error)}
    templates = tokenizer.chat_template or {}
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "splits_special_tokens": tokenizer.split_special_tokens,
        "sanitizes_control_tokens": tokenizer.sanitize_control_tokens,
        "special_tokens": tokenizer.special_tokens_map,
        "templates": {"default": templates} if isinstance(templates, str) else templates,
    }


def _describe_generation(folder: Path) -> dict[str, Any]:
    from transformers import GenerationConfig

    file = folder / "generation_config.json"
    try:
        if file.exists():
            config = GenerationConfig.from_dict(read_json(file))
        else:
            config = GenerationConfig.from_model_config(read_json(folder / "config.json"))
    except (TypeError, ValueError) as error:
        raise Error(f"the settings for generating in {folder} are not valid: {error}") from error
    return config.to_diff_dict()


def _find_weights(folder: Path, name: str, commit: str | None) -> list[str]:
    """With the `commit` of a model on the hub, it downloads them."""
    from transformers.modeling_utils import _get_resolved_checkpoint_files

    index = "model.safetensors.index.json"
    read_json(folder / index)  # For its message.
    chosen = read_json(folder / "config.json").get("transformers_weights")
    try:
        with _without_byte_order_marks(folder) as clean, hiding_downloads():
            files, _ = _get_resolved_checkpoint_files(
                name if commit else clean,
                variant=None,
                gguf_file=None,
                use_safetensors=True,
                user_agent=None,
                is_remote_code=True,  # Or else it would ask the hub to convert a pickle.
                transformers_explicit_filename=chosen,
                download_kwargs={"revision": commit},
            )
    except Exception as error:  # A malformed index can raise anything.
        if len(named := list(folder.glob(AUTOGPTQ_PATTERN))) == 1:
            return [named[0].name]
        cause = " ".join(str(error).replace(str(clean), name).split())
        raise Error(
            f"cannot find the weights of {name}: {cause} Expected model.safetensors, or shards "
            f"that {index} lists; pickled weights such as pytorch_model.bin are never read"
        ) from error
    # On the hub, a file's path goes on after the commit.
    root = commit or clean.name
    return [file.partition(f"{root}/")[2] for file in map(str, files or ())]


def _has_conversions(folder: Path) -> bool:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    from quant_peft.checkpoints.classes import load_config

    try:
        config = load_config(read_json(folder / "config.json"))
        kinds = config.model_type, config.get_text_config(decoder=True).model_type
    except Exception:  # Compiling says what is wrong.
        return False
    return any(
        isinstance(rule, WeightConverter)
        for kind in (*kinds, *map(str, config.architectures or ()))
        for rule in get_checkpoint_conversion_mapping(kind) or ()
    )


def resolve(folder: str, name: str, commit: str | None, is_adapter: bool) -> dict[str, Any]:
    """The fields of a `Resolution`. An adapter's folder has only a tokenizer to ask about."""
    path = Path(folder)
    answer = _describe_tokenizer(path, name)
    if not is_adapter:
        answer["generation"] = _describe_generation(path)
        answer["weight_files"] = _find_weights(path, name, commit)
        answer["has_conversions"] = _has_conversions(path)
    return answer


def encode_chat(
    folder: str, name: str, messages: list[dict[str, Any]], variables: dict[str, Any]
) -> list[int]:
    tokenizer = open_tokenizer(Path(folder), name)
    encoded: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
    return encoded["input_ids"]
