"""The header that opens every exchange, by which two ranks check that they mean the same thing."""

import struct
from typing import NamedTuple

from autodist.comm.site import user_site

_SITE_BYTES = 192
_FORMAT = struct.Struct(f"<qq{_SITE_BYTES}s240s")
HEADER_BYTES = _FORMAT.size
AGREED_BYTES = 16
"""The leading bytes, route and fingerprint, that are equal between ranks that agree."""
UNKNOWN = 0
"""The fingerprint of a rank that takes the sender's, or that runs with AUTODIST_CHECK=0."""


class Header(NamedTuple):
    route: int
    fingerprint: int
    site: str
    what: str


def read_header(message: bytes | bytearray) -> Header:
    route, fingerprint, *texts = _FORMAT.unpack_from(message)
    site, what = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
    return Header(route, fingerprint, site, what)


class Call:
    """One collective as this rank enters it. An unknown fingerprint is filled in by the peers."""

    __slots__ = ("fingerprint", "header")

    def __init__(self, route: int, fingerprint: int, what: bytes) -> None:
        self.fingerprint = fingerprint
        site = user_site().encode(errors="replace")[-_SITE_BYTES:]
        self.header = _FORMAT.pack(route, fingerprint, site, what)
