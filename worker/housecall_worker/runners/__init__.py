"""Runners, which execute one stage of a model in a container or a process."""
