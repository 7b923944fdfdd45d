"""The routes, and what happens around every request."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Protocol

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from quant_peft.serving.access import Access
from quant_peft.serving.api_error import ApiError
from quant_peft.serving.catalog import Catalog
from quant_peft.serving.metrics import Metrics
from quant_peft.serving.transport import MOST_BODY_BYTES, STATUS, to_api_error

_MODEL_ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_CLIENT_LEFT = 499
"""nginx's status for this, which appears only in the metrics."""


class Service(Protocol):
    """A language model, or an encoder."""

    catalog: Catalog

    def start(self, metrics: Metrics, on_failure: Callable[[Exception], object]) -> None:
        """Is called on the event loop, before any request."""

    def list_handlers(self) -> Mapping[str, Handler]: ...
    async def read_statistics(self) -> Mapping[str, int]: ...
    async def reload(self) -> None: ...
    def close(self) -> None: ...


def _respond_with(error: ApiError) -> web.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return web.json_response(error.describe(), status=error.status, headers=headers)


class Application:
    def __init__(self, service: Service, access: Access, metrics: Metrics) -> None:
        self._service, self._access, self._metrics = service, access, metrics
        self._under_way, self._is_draining = 0, False
        self._has_drained = asyncio.Event()

    def build(self) -> web.Application:
        app = web.Application(
            middlewares=[self._count, self._guard], client_max_size=MOST_BODY_BYTES
        )
        app.router.add_get("/health", self._get_health)
        app.router.add_get("/metrics", self._get_metrics)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._get_model)
        handlers = self._service.list_handlers()
        for path in _MODEL_ROUTES:
            app.router.add_post(path, handlers.get(path, self._refuse_route))
        return app

    async def drain(self) -> None:
        """Refuses new requests, and waits for those under way."""
        self._is_draining = True
        if self._under_way:
            await self._has_drained.wait()

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        started, status = time.monotonic(), _CLIENT_LEFT
        self._under_way += 1
        try:
            response = await handler(request)
            status = request.get(STATUS, response.status)
            return response
        finally:
            self._under_way -= 1
            if self._is_draining and not self._under_way:
                self._has_drained.set()
            # The path itself would let clients make any number of labels.
            resource = request.match_info.route.resource
            route = resource.canonical if resource else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.monotonic() - started)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._access.check_origin(request.headers)
            if request.path != "/health":  # A load balancer's probe has no key.
                self._access.check_key(request.headers)
            if self._is_draining:
                raise ApiError("the server is shutting down", 503)
            return await handler(request)
        except ConnectionError:
            raise
        except Exception as error:
            return _respond_with(to_api_error(error))

    async def _get_health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _get_metrics(self, _: web.Request) -> web.Response:
        text = self._metrics.render(await self._service.read_statistics())
        kind = prometheus_client.CONTENT_TYPE_PLAIN_0_0_4
        return web.Response(body=text, headers={"Content-Type": kind})

    async def _list_models(self, _: web.Request) -> web.Response:
        return web.json_response(self._service.catalog.describe_all())

    async def _get_model(self, request: web.Request) -> web.Response:
        return web.json_response(self._service.catalog.describe(request.match_info["name"]))

    async def _refuse_route(self, request: web.Request) -> web.Response:
        served = " and ".join(self._service.list_handlers())
        raise ApiError(f"{self._service.catalog.base} serves {served}, but not {request.path}")
