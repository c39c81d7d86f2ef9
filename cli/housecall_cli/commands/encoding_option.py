"""The `--encoding` option of the commands that read a user's CSV files."""

from typing import Annotated

import typer

from housecall_core.text_encoding import Encoding

EncodingOption = Annotated[
    Encoding, typer.Option(case_sensitive=False, help="The encoding of the CSV files.")
]
