"""The throughput of a push, and the share of its processor time spent on the event loop.

The event loop's time is what other requests wait for. Linux only. Takes the layer's size in MB.
"""

import gzip
import hashlib
import os
import random
import sys
import tempfile
import time
from itertools import repeat
from pathlib import Path

from tests.support.stack import Stack


def read_processor_seconds(path):
    user, system = Path(path).read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def main(megabytes=2048):
    member = gzip.compress(random.Random(0).randbytes(8 * 2**20).hex().encode(), 1)
    member_count, hasher = megabytes * 2**20 // len(member), hashlib.sha256()
    for _ in range(member_count):
        hasher.update(member)
    with (
        tempfile.TemporaryDirectory() as directory,
        Stack(Path(directory)).start_services() as stack,
    ):
        (stack.directory / "c.toml").write_text('name = "c"\ntitle = "T"\n')
        stack.organizer("challenge", "create", stack.directory / "c.toml")
        pid = stack.server.pid
        counters = f"/proc/{pid}/stat", f"/proc/{pid}/task/{pid}/stat"
        with stack.create_http_client(stack.add_team("A")) as client:
            location = client.post("/v2/a/model/blobs/uploads/").headers["Location"]
            before, start = list(map(read_processor_seconds, counters)), time.perf_counter()
            client.patch(
                location, content=repeat(member, member_count), timeout=60
            ).raise_for_status()
            digest = {"digest": f"sha256:{hasher.hexdigest()}"}
            client.put(location, params=digest, timeout=60).raise_for_status()
            seconds = time.perf_counter() - start
        total_seconds, event_loop_seconds = (
            read_processor_seconds(path) - initial
            for path, initial in zip(counters, before, strict=True)
        )
    print(f"{megabytes} MB of gzip took {seconds:.1f} s, at {megabytes / seconds:.0f} MB/s.")
    print(
        f"The server used {total_seconds:.1f} s of processor time, "
        f"{event_loop_seconds:.1f} s of it on the event loop."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
