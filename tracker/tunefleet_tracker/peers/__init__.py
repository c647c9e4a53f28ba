"""The tracker's one port, and each kind of peer that comes through it."""
