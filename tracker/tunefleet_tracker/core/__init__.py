"""Who gets which device. No sockets, clocks or randomness: calls in, effects out."""
