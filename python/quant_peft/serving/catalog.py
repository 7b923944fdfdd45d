"""The names that a request may give as its `model`."""

import time
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from quant_peft.serving.api_error import ApiError


class Catalog:
    """A name is only ever compared with these, and never opened."""

    def __init__(self, base: str, adapters: Iterable[str] = ()) -> None:
        self.base, self._adapters = base, list(adapters)
        self._base_names = base, PurePosixPath(base).name
        self._created = int(time.time())
        for name in self._adapters:
            if name in self._base_names:
                raise ValueError(f"the adapter '{name}' has the name of the model")

    def resolve(self, name: str | None) -> str:
        """The listed name."""
        if not name or name in self._base_names:
            return self.base
        if name in self._adapters:
            return name
        served = ", ".join([self.base, *self._adapters])
        message = f"the model '{name[:200]}' does not exist; this server has {served}"
        raise ApiError(message, 404, code="model_not_found", param="model")

    def describe(self, name: str) -> dict[str, Any]:
        return {
            "id": self.resolve(name),
            "object": "model",
            "created": self._created,
            "owned_by": "quant-peft",
            "parent": self.base if name in self._adapters else None,
        }

    def describe_all(self) -> dict[str, Any]:
        return {"object": "list", "data": list(map(self.describe, [self.base, *self._adapters]))}
