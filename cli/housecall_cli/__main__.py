"""Runs the command line as `python -m housecall_cli`."""

from housecall_cli.main import main

main()
