"""The error that every decoder raises."""


class ProtocolError(Exception):
    """A peer sent something that the protocol does not allow. The text names what."""
