"""Failures, as the API reports them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from quant_peft.errors import Error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Its message may quote the request, so it goes to the client and never to a log."""

    def __init__(
        self, message: str, status: int = 400, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def describe(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **details}}


@contextlib.contextmanager
def blaming_the_request() -> Iterator[None]:
    """Around calls that check their arguments, when those come from a client."""
    try:
        yield
    except (Error, ValueError, TypeError, OverflowError) as error:
        raise ApiError(str(error)) from None
