"""Prints the CLI's commands, parameters and settings as JSON. Run it in a process of its own.

It intercepts the Typer application that `python -m housecall_cli` builds, so that it depends on
no other module or identifier of the project.
"""

import json
import runpy
import sys
from enum import EnumType
from typing import get_args
from unittest.mock import patch

import typer
from pydantic_settings import BaseSettings


def capture_root_command(*arguments):
    with (
        patch.object(typer.Typer, "__call__", autospec=True) as call,
        patch.object(sys, "argv", ["housecall", *arguments]),
    ):
        runpy.run_module("housecall_cli", run_name="__main__")
    return typer.main.get_command(call.call_args.args[0])


def list_choices(parameter):
    annotation = parameter.type_descriptor.annotation
    for member_type in (annotation, *get_args(annotation)):
        if isinstance(member_type, EnumType):
            yield from (member.value for member in member_type)


def list_parameters(command, path):
    """Yield one line for each command, flag, positional argument and choice under `command`."""
    yield path
    argument_index = 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            argument_index += 1
            names = [f"<argument {argument_index}{'...' * (parameter.nargs == -1)}>"]
        else:
            value = "" if parameter.is_flag else " VALUE..." if parameter.multiple else " VALUE"
            names = [flag + value for flag in (*parameter.opts, *parameter.secondary_opts)]
        for name in names:
            yield f"{path} {name}"
            yield from (f"{path} {name}={choice}" for choice in list_choices(parameter))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_parameters(subcommand, f"{path} {name}")


def find_settings_class():
    return next(
        subclass
        for subclass in BaseSettings.__subclasses__()
        if subclass.model_config["env_prefix"] == "HOUSECALL_"
    )


if __name__ == "__main__":
    root = capture_root_command()
    parameters = set(list_parameters(root, "housecall"))
    for command_name in root.commands:  # a command's parameters load only when it is invoked
        parameters.update(list_parameters(capture_root_command(command_name), "housecall"))
    settings_schema = find_settings_class().model_json_schema()
    print(json.dumps({"parameters": sorted(parameters), "settings_schema": settings_schema}))
