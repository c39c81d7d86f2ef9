"""The commands. `housecall_cli.main.COMMANDS` maps each name to its implementation."""
