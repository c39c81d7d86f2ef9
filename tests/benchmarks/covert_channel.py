"""The bits per run that a test submission leaks, and the bounds in docs/explanation/security.md.

One team sends a random message in each run of its whole default quota.
"""

import math
import random
import sys
import tempfile
from contextlib import contextmanager

from housecall_core.challenge_spec import Quota
from housecall_server.settings import ServerSettings
from tests.support import covert_entry, leak_bound
from tests.support.covert_channel import CovertChannel
from tests.support.server_harness import ServerHarness


@contextmanager
def open_channel():
    with (
        tempfile.TemporaryDirectory() as home,
        ServerHarness(ServerSettings(home=home)).run_server() as server,
    ):
        server.create_default_challenge()
        yield CovertChannel(server)


def main():
    messages = random.Random(0).choices(range(covert_entry.count_messages()), k=Quota().total)
    with open_channel() as channel:
        correct_count = sum(channel.transmit_message(message) == message for message in messages)
    bits = math.log2(covert_entry.count_messages())
    print(f"Decoded {correct_count} of {len(messages)} messages of {bits:.1f} bits, one per run.")
    with open_channel() as channel:
        distinct_count = len(set(channel.transmit_leaderboard_messages()))
    print(f"Rank and band against one known rival: {math.log2(distinct_count):.1f} bits.\n")
    print(*leak_bound.format_value_table_rows(), "", sep="\n")
    print(*leak_bound.format_quota_table_rows(bits), "", sep="\n")
    print(f"Head to head: at most {math.ceil(leak_bound.compute_head_to_head_bits())} bits.")
    sys.exit(correct_count < len(messages))


if __name__ == "__main__":
    main()
