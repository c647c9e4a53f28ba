"""The tracker: matches clients to devices. Private."""

from importlib.metadata import version

VERSION = version("tunefleet")
