"""Runs a service until a signal ends it."""

import asyncio
import logging
import signal
from collections.abc import Callable

from aiohttp import web

from quant_peft.errors import Error
from quant_peft.serving.application import Application, Service
from quant_peft.serving.listener import BACKLOG, Listener
from quant_peft.serving.metrics import Metrics
from quant_peft.serving.transport import PATIENCE_SECONDS, log_failure
from quant_peft.support.progress import LOG

_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


def _make_runner(application: Application) -> web.AppRunner:
    # aiohttp's messages about a malformed request quote it.
    silent = logging.getLogger("quant_peft.serving.aiohttp")
    silent.disabled = True
    return web.AppRunner(
        application.build(),
        handler_cancellation=True,
        shutdown_timeout=PATIENCE_SECONDS,
        access_log=None,
        logger=silent,
    )


class _Server:
    def __init__(self, service: Service, listener: Listener) -> None:
        self._service, self._listener = service, listener
        self._is_stopping = asyncio.Event()
        self._reloads: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None

    def _stop(self) -> None:
        if self._is_stopping.is_set():
            raise KeyboardInterrupt
        LOG.info("Finishing the answers under way; signal again to stop at once")
        self._is_stopping.set()

    def _fail(self, error: Exception) -> None:
        log_failure(error)
        self._failure = error
        self._is_stopping.set()

    def _reload(self) -> None:
        self._reloads.add(task := asyncio.create_task(self._service.reload()))
        task.add_done_callback(self._reloads.remove)

    async def _serve(self, metrics: Metrics, on_ready: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        application = Application(self._service, self._listener.access, metrics)
        await (runner := _make_runner(application)).setup()
        for number in _SIGNALS:
            loop.add_signal_handler(number, self._reload if number == signal.SIGHUP else self._stop)
        await (site := web.SockSite(runner, self._listener.socket, backlog=BACKLOG)).start()
        on_ready()
        await self._is_stopping.wait()
        await site.stop()
        # The runner's own shutdown would stop reading the bodies that are still arriving.
        await application.drain()
        await runner.cleanup()

    async def run(self, on_ready: Callable[[], object]) -> None:
        self._service.start(metrics := Metrics(), self._fail)
        try:
            await self._serve(metrics, on_ready)
        finally:
            self._service.close()
        if self._failure is not None:
            # Only the runtime's own messages are known to quote no prompt.
            cause = self._failure if isinstance(self._failure, Error) else "see above"
            raise Error(f"the engine failed: {cause}")


def serve(service: Service, listener: Listener, on_ready: Callable[[], object]) -> None:
    """Returns after SIGTERM or Ctrl-C, once the answers under way are complete."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        asyncio.run(_Server(service, listener).run(on_ready))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
