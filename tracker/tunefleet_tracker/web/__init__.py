"""The HTTP side: REST API, event stream, metrics and dashboard."""
