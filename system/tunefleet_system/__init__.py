"""Operating-system plumbing that the tracker, server and client share. Private."""
