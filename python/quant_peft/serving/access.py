"""Who may send requests."""

import hmac
import ipaddress
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass

from quant_peft.serving.api_error import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@dataclass(frozen=True)
class Access:
    host: str
    """As the user named it."""
    is_local: bool
    key: str | None

    def _names_this_machine(self, url: str) -> bool:
        try:
            host = urllib.parse.urlsplit(url).hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host == self.host.lower()

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """Any web page can make a browser send requests to loopback. They then carry the page's
        Origin, or its Host if the page has pointed its own name at loopback."""
        if not self.is_local:
            return
        for header, prefix in ("Host", "//"), ("Origin", ""):
            if header in headers and not self._names_this_machine(prefix + headers[header]):
                message = f"the {header} header must name this machine, but is '{headers[header]}'"
                raise ApiError(message, 403, code="foreign_origin")

    def check_key(self, headers: Mapping[str, str]) -> None:
        if self.key is None:
            return
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        is_right = hmac.compare_digest(_encode(key.strip()), _encode(self.key))
        if scheme.lower() != "bearer" or not is_right:
            message = "the API key is missing or wrong; send 'Authorization: Bearer KEY'"
            raise ApiError(message, 401, code="invalid_api_key")
