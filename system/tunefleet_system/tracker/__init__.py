"""Reaching a tracker, as clients and servers both do."""
