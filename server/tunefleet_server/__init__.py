"""The device server: runs each session under a watchdog. Private."""
