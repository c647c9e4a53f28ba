"""The processes that hold the TVM runtime: the fork server and its workers.

Nothing here may start a thread or an event loop, or touch a GPU before the fork.
"""
