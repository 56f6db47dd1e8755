"""Decides whose requests the server takes."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping

from pumice.text._protocol import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time does not even tell a key's length."""
    return hashlib.sha256(key.encode()).digest()


def check(headers: Mapping[str, str], api_key: str | None) -> None:
    host, origin = headers.get("host", ""), headers.get("origin")
    # Any web page can have its visitor's browser send requests to loopback, but the browser then says whose they are.
    is_foreign = origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}")
    if is_foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise ApiError(403, "requests from web pages of other origins are refused", "forbidden_origin")
    if api_key is None:
        # A page whose own name has been pointed at loopback is of the same origin. It would not know a key, though.
        if not is_loopback(re.sub(r":\d+$", "", host).removeprefix("[").removesuffix("]")):
            raise ApiError(403, "a server without --api-key answers only to a loopback name", "forbidden_host")
        return
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if not (hmac.compare_digest(_digest(key.strip()), _digest(api_key)) and scheme.lower() == "bearer"):
        raise ApiError(401, "the API key is wrong or missing; send `Authorization: Bearer KEY`", "invalid_api_key")
