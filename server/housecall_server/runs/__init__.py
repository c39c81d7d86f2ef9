"""The run queue, the run state machine and the workers that execute runs."""
