"""One end of a TLS connection, as bytes in and bytes out.

The loop's own TLS cannot be given bytes that have been read already, and our ports must read some
to know that a peer speaks TLS at all.
"""

import contextlib
import hashlib
import ssl

_RECORD_BYTES = 16 * 1024
_HANDSHAKE_RECORD = b"\x16"


def opens_tls(first_bytes: bytes) -> bool:
    """No other protocol of ours or of TVM's starts with this byte."""
    return first_bytes.startswith(_HANDSHAKE_RECORD)


def fingerprint_of(certificate_der: bytes) -> str:
    return "sha256:" + hashlib.sha256(certificate_der).hexdigest()


class TlsCodec:
    """Methods raise `ssl.SSLError`, after which `output` may hold an alert for the peer."""

    def __init__(
        self, context: ssl.SSLContext, *, accepted: bool, host_name: str | None = None
    ) -> None:
        self.context = context
        self.established = False
        self.ended = False
        """The peer has said that it will send no more."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, accepted, host_name)

    def peer_fingerprint(self) -> str:
        return fingerprint_of(self._ssl.getpeercert(binary_form=True) or b"")

    def decrypt(self, data: bytes) -> bytes:
        """All that `data` completes. It also drives the handshake; a dialler starts with b""."""
        self._incoming.write(data)
        records = []
        try:
            if not self.established:
                self._ssl.do_handshake()
                self.established = True
            while self._incoming.pending and not self.ended:
                records.append(record := self._ssl.read(_RECORD_BYTES))
                self.ended = not record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        return b"".join(records)

    def encrypt(self, data: bytes | bytearray | memoryview) -> bytes:
        rest = memoryview(data).cast("B")
        while rest:
            rest = rest[self._ssl.write(rest) :]
        return self.output()

    def output(self) -> bytes:
        """What TLS itself has to say to the peer."""
        return self._outgoing.read()

    def close_notify(self) -> bytes:
        if self.established:
            with contextlib.suppress(ssl.SSLError):  # It would wait for the peer's.
                self._ssl.unwrap()
        return self.output()
