"""Controls the clock of a server that runs in another process."""

import sys
import threading
import time


class OffsetClock:
    def __init__(self, offset_path):
        self.offset_path = offset_path
        self.offset = 0
        self._lock = threading.Lock()
        self.advance_to(0)

    def build_server_command(self, port=0):
        module = "tests.support.offset_clock_server"
        return [sys.executable, "-m", module, self.offset_path, f"--port={port}"]

    def read_timestamp(self):
        return time.time() + self.offset

    def step(self, seconds):
        """Step the clock forward, or backward if `seconds` is negative."""
        with self._lock:
            self.offset += seconds
            self.offset_path.with_suffix(".new").write_text(str(self.offset))
            self.offset_path.with_suffix(".new").replace(self.offset_path)

    def advance_to(self, second):
        """Advance to the next time that is `second` seconds after a quarter hour."""
        self.step((second - self.read_timestamp()) % 900)
