"""Measure TVM modules on a fleet of devices."""
