"""What an entry can carry out through its visible results, and the security page's figures."""

import math
import random

from tests.support import covert_entry, leak_bound
from tests.support.covert_channel import CovertChannel
from tests.support.paths import ROOT
from tests.support.server_fixtures import on_sqlite


@on_sqlite
def test_the_entry_carries_out_more_than_zero_bits_and_at_most_the_bound(server):
    message_count = covert_entry.count_messages()
    messages = [
        *random.Random(1).choices(range(message_count), k=12),
        *covert_entry.list_failure_messages()[::3],
        message_count - 1,
    ]
    channel = CovertChannel(server)
    assert [channel.transmit_message(message) for message in messages] == messages
    assert 0 < math.log2(message_count) <= leak_bound.compute_bits_per_run()


@on_sqlite
def test_the_rank_and_the_band_carry_a_message(server):
    messages = list(range(covert_entry.LEADERBOARD_MESSAGE_COUNT))
    assert CovertChannel(server).transmit_leaderboard_messages() == messages


def test_the_security_page_gives_the_computed_figures():
    achieved_bits = math.log2(covert_entry.count_messages())
    expected_texts = [
        f"**{achieved_bits:.1f} bits per run**",
        f"**{leak_bound.compute_bits_per_run():.1f} bits per run**",
        f"{math.log2(covert_entry.LEADERBOARD_MESSAGE_COUNT):.1f} bits through its rank",
        f"at most {math.ceil(leak_bound.compute_head_to_head_bits())} bits",
        *leak_bound.format_value_table_rows(),
        *(
            f"| {name} | {math.ceil(bits)} |"
            for name, bits in leak_bound.compute_report_bits().items()
        ),
        *leak_bound.format_quota_table_rows(achieved_bits),
    ]
    page = (ROOT / "docs/explanation/security.md").read_text()
    assert [text for text in expected_texts if text not in page] == []
