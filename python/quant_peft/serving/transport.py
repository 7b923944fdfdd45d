"""Reading bodies and writing server-sent events, with limits on what a client can hold up."""

import asyncio
import json
import traceback
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from quant_peft.serving.api_error import ApiError
from quant_peft.serving.bodies import Kind, parse_body
from quant_peft.support.progress import LOG

MOST_BODY_BYTES = 8 << 20
PATIENCE_SECONDS = 60
"""For a client to send its body, or to go on reading once the buffers are full."""
STATUS = web.RequestKey("status", int)
"""That of an error which came after the headers were sent."""


def log_failure(error: BaseException) -> None:
    """Without the exception's message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    LOG.error("Unexpected %s:\n%s", type(error).__name__, frames)


def to_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        return ApiError(error.reason.lower(), error.status)
    log_failure(error)
    return ApiError("the server failed to handle the request", 500)


async def read_body(request: web.Request, kind: type[Kind]) -> Kind:
    too_large = ApiError(f"the body has more than {MOST_BODY_BYTES} bytes", 413)
    if (request.content_length or 0) > MOST_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            content = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise ApiError("the body is not encoded as its headers say") from None
    except TimeoutError:
        raise ApiError(f"the body did not arrive in {PATIENCE_SECONDS} s", 408) from None
    return await asyncio.to_thread(parse_body, kind, content)


async def _format_events(
    request: web.Request, events: AsyncIterator[dict[str, Any]]
) -> AsyncIterator[str]:
    try:
        async for event in events:
            yield json.dumps(event, separators=(",", ":"))
    except Exception as error:
        failure = to_api_error(error)
        request[STATUS] = failure.status
        yield json.dumps(failure.describe())
    yield "[DONE]"


async def send_events(
    request: web.Request, events: AsyncIterator[dict[str, Any]]
) -> web.StreamResponse:
    # The last header keeps nginx from holding events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    response.content_type = "text/event-stream"
    await response.prepare(request)
    try:
        async for data in _format_events(request, events):
            async with asyncio.timeout(PATIENCE_SECONDS):
                await response.write(f"data: {data}\n\n".encode())
    except TimeoutError:
        if request.transport is not None:
            request.transport.abort()
        raise ConnectionResetError("the client stopped reading") from None
    return response
