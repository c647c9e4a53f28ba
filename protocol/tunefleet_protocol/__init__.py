"""Bytes and models that every part of tunefleet shares. Private; does no I/O."""
