"""`make bench`: stock TVM and tunefleet side by side, on loopback."""
