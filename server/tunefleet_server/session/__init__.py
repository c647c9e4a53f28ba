"""One client and one worker: the relay between them, its watchdog and its reports."""
