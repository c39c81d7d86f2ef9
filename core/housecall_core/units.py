"""Conversion factors for sizes and durations."""

BYTES_PER_KB = 2**10
BYTES_PER_MB = 2**20
KB_PER_MB = 2**10
BYTES_PER_STAT_BLOCK = 512  # The unit of `os.stat_result.st_blocks`.
SECONDS_PER_DAY = 86_400
