"""A fleet under random faults. `make soak` runs the long form."""
