"""The adapters that requests pick by name, and replacing them while requests run."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from quant_peft.adapters.adapter import Adapter
from quant_peft.errors import Error
from quant_peft.language.model import LanguageModel
from quant_peft.serving.engine_thread import EngineThread
from quant_peft.support.progress import LOG


@dataclass
class _Version:
    adapter: Adapter
    users: int = 0
    """The requests that have picked it. The engine may not have seen them yet."""
    is_unused: asyncio.Event = field(default_factory=asyncio.Event)


class ServedAdapters:
    def __init__(self, paths: Mapping[str, str]) -> None:
        self._paths = paths
        self._current = {name: _Version(Adapter.load(path)) for name, path in paths.items()}
        self._reloading = asyncio.Lock()

    def list_adapters(self) -> list[Adapter]:
        return [version.adapter for version in self._current.values()]

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[Adapter | None]:
        """None for the name of the base model."""
        if (version := self._current.get(name)) is None:
            yield None
            return
        version.users += 1
        version.is_unused.clear()
        try:
            yield version.adapter
        finally:
            version.users -= 1
            if not version.users:
                version.is_unused.set()

    async def reload(self, model: LanguageModel, engine: EngineThread) -> None:
        """Reads each from its path again. A request under way keeps the one that it picked."""
        retired = []
        async with self._reloading:
            for name, path in self._paths.items():
                try:
                    adapter = await asyncio.to_thread(Adapter.load, path)
                    await engine.call(functools.partial(model.attach, adapter))
                except (Error, OSError, ValueError) as error:
                    LOG.warning("warning: the adapter %s stays as it was: %s", name, error)
                    continue
                retired.append(self._current[name])
                self._current[name] = _Version(adapter)
                LOG.info("Reloaded the adapter %s", name)
        for version in retired:
            if version.users:
                await version.is_unused.wait()
            await engine.call(functools.partial(model.detach, version.adapter))
