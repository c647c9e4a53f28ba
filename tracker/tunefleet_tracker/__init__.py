"""The tracker: matches clients to devices. Private."""
