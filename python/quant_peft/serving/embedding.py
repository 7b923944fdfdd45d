"""Embeddings of texts, from a sentence-transformers model that runs compiled code."""

import contextlib
import importlib.util
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.errors import Error, MissingExtraError
from quant_peft.language.hub import is_gguf
from quant_peft.support.extras import require
from quant_peft.support.progress import hiding_downloads, shows_progress

Features = dict[str, Any]
"""What the model's tokenizer makes of one input. Most are lists with a number for each token."""
_MODULES = "modules.json"
_WANTED = ["*.json", "*.jinja", "*.model", "*vocab.txt", "*merges.txt", "*.safetensors"]
_OTHER_FORMATS = ["onnx/*", "openvino/*"]
_SAFE_TWINS = {"pytorch_model": "model.safetensors", "adapter_model": "adapter_model.safetensors"}
"""The stems of pickled weights, each with the file that is loaded in its place."""
_BATCH_TOKENS = 2048
"""With padding. A larger batch is no faster, and takes more memory."""


def _find_snapshot(name: str, revision: str | None) -> Path | None:
    """The folder of what has been downloaded before, which need not be all."""
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, x, revision=revision) for x in (_MODULES, "config.json"))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _hub_has_modules(name: str, revision: str | None) -> bool:
    from huggingface_hub import errors, file_exists, get_cached_repo_tree

    from quant_peft.checkpoints.resolution import find_resolution

    if snapshot := _find_snapshot(name, revision):
        if (snapshot / _MODULES).is_file():
            return True
        if find_resolution(snapshot.resolve()):  # Then all of its JSON files were downloaded.
            return False
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            listing = get_cached_repo_tree(name, revision=snapshot.name)
            return any(file.path == _MODULES for file in listing)
    return file_exists(name, _MODULES, revision=revision)


def is_encoder(model: str, revision: str | None) -> bool:
    """Whether it is a sentence-transformers model. The hub is asked only if no file here tells."""
    path = Path(model)
    if path.exists() or path.suffix == ".qpf" or is_gguf(path):
        return (path / _MODULES).is_file()
    try:
        return _hub_has_modules(model, revision)
    except Exception:  # Opening it as a language model fails too, and explains why.
        return False


def _locate(name: str, revision: str | None) -> Path:
    if Path(name).exists():
        if revision is not None:
            raise Error(f"{name} is a folder, and only a model on the hub has revisions")
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        if snapshot := _find_snapshot(name, revision):
            revision = snapshot.name  # A model changes only when it is updated.
        with hiding_downloads():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=_WANTED, ignore_patterns=_OTHER_FORMATS
            )
    except Exception as error:  # The hub's client also lets those of its HTTP library through.
        raise Error(f"'{name}' is no folder, and downloading it failed: {error}") from error
    return Path(folder)


def _refuse_pickles(folder: Path) -> None:
    """sentence-transformers has no option against them for the layers after the transformer."""
    for stem, twin in _SAFE_TWINS.items():
        for file in (*folder.glob(f"{stem}.bin"), *folder.glob(f"*/**/{stem}.bin")):
            if not any(file.with_name(name).is_file() for name in (twin, f"{twin}.index.json")):
                raise Error(f"{file} is a pickle, which is never read; save it as safetensors")


def _load(name: str, revision: str | None) -> Any:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise MissingExtraError(
            "serving embeddings needs sentence-transformers; "
            "install it with: pip install 'quant-peft[hub]' sentence-transformers"
        )
    require("torch", "serving embeddings")
    _refuse_pickles(folder := _locate(name, revision))
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    if not shows_progress():
        disable_progress_bar()
    try:
        return SentenceTransformer(
            str(folder),
            device="cpu",
            trust_remote_code=False,
            local_files_only=True,
            model_kwargs={"use_safetensors": True, "dtype": torch.float32},
        ).eval()
    except Exception as error:  # A broken file can raise anything.
        raise Error(f"sentence-transformers cannot load {name}: {error}") from error


def _find_position_offset(transformer: Any) -> int | None:
    """RoBERTa and its kin, such as MPNet, count positions on from their padding token's id."""
    table = getattr(getattr(transformer, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def _group_by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The indices of each batch. Inputs of similar lengths need little padding."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        count = max(1, _BATCH_TOKENS // lengths[waiting[0]])
        yield waiting[:count]
        del waiting[:count]


class Encoder:
    """It is compiled here, so that no request waits for that.

    Without a scheme it stays in float, since embeddings are stored and compared with those of
    other programs.
    """

    def __init__(
        self, model: str, revision: str | None, quantize: str | None, threads: int
    ) -> None:
        self.name = model
        self._model = _load(model, revision)
        from quant_peft.in_transformers.optimizing import optimize

        if (transformer := self._model.transformers_model) is None:
            raise Error(f"{model} holds no model of transformers, so there is nothing to compile")
        self._vocabulary: int = transformer.get_input_embeddings().num_embeddings
        self._position_offset = _find_position_offset(transformer)
        self._limit: int = self._model.max_seq_length
        self._prompt = self._model.prompts.get(self._model.default_prompt_name)
        self._lock = threading.Lock()  # Tokenizing changes the tokenizer's settings.
        is_float = quantize in (None, "none")
        activations = "float" if is_float else "int8"
        optimize(self._model, quantize=quantize or "none", activations=activations, threads=threads)
        self._example = self._tokenize("a")
        self.dimensions: int = self.encode(["One text.", "And a longer one."])[0].shape[1]

    def _tokenize(self, text: str) -> Features:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError("an input is not valid UTF-8") from error
        # A multimodal model would take a bare string that looks like a path or a URL for one.
        features = self._model.preprocess(
            [{"text": text}],
            prompt=self._prompt,
            processing_kwargs={"text": {"truncation": False, "verbose": False}},
        )
        return {key: x[0].tolist() if hasattr(x, "tolist") else x for key, x in features.items()}

    def _wrap_ids(self, ids: Sequence[int]) -> Features:
        """With the features of a text, since a call with other ones would be compiled anew."""
        for token in ids:
            if type(token) is not int or not 0 <= token < self._vocabulary:
                known = f"which are 0 to {self._vocabulary - 1}"
                raise ValueError(f"{token!r} is none of the model's token ids, {known}")
        features = {
            key: value[:1] * len(ids) if isinstance(value, list) else value
            for key, value in self._example.items()
            if key != "prompt_length"
        }
        return features | {"input_ids": list(ids)}

    def _prepare(self, index: int, given: str | Sequence[int]) -> Features:
        if not given:
            raise ValueError(f"input {index} is empty")
        features = self._tokenize(given) if isinstance(given, str) else self._wrap_ids(given)
        if not 0 < (length := len(features["input_ids"])) <= self._limit:
            limit = f"the model takes from 1 to {self._limit}"
            raise ValueError(f"input {index} has {length} tokens, and {limit}")
        return features

    def _run_batch(self, batch: Sequence[Features]) -> NDArray[np.float32]:
        import torch

        lists = [{key: x for key, x in each.items() if isinstance(x, list)} for each in batch]
        padded = self._model.tokenizer.pad(lists, return_tensors="pt", verbose=False)
        if (offset := self._position_offset) is not None:
            # Inside the model, this sum would have it compiled again for each length.
            is_token = padded["input_ids"] != offset
            padded["position_ids"] = is_token.cumsum(1) * is_token + offset
        with torch.no_grad():
            embeddings = self._model(batch[0] | dict(padded))["sentence_embedding"]
        return embeddings[:, : self._model.truncate_dim].numpy()

    def encode(self, inputs: Sequence[str | Sequence[int]]) -> tuple[NDArray[np.float32], int]:
        """An embedding for each input, and the number of their tokens.

        Token ids are taken as they are, so they should include the model's special tokens.
        """
        if not inputs:
            raise ValueError("there is no input")
        with self._lock:
            prepared = [self._prepare(index, given) for index, given in enumerate(inputs)]
            lengths = [len(features["input_ids"]) for features in prepared]
            batches = list(_group_by_length(lengths))
            parts = [self._run_batch([prepared[index] for index in batch]) for batch in batches]
        return np.concatenate(parts)[np.argsort(np.concatenate(batches))], sum(lengths)
