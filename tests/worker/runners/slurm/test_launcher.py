from types import SimpleNamespace

from housecall_worker.runners.slurm import commands
from housecall_worker.runners.slurm.launcher import SlurmLauncher


def test_an_ended_job_that_the_controller_restores_is_cancelled(monkeypatch):
    output_by_command = {
        "scontrol": "is UP",
        "squeue": "30|RUNNING|None|housecall-w-ended\n31|RUNNING|None|housecall-w-running\n",
    }
    executed_commands = []

    def run_command(*command):
        executed_commands.append(command)
        return output_by_command.get(command[0], "")

    monkeypatch.setattr(commands, "_run_command", run_command)
    launcher = SlurmLauncher(None, None, owner_id="w", holds_results=lambda: False)
    launcher._remove_job(SimpleNamespace(id="housecall-w-ended", stop=lambda: True))
    assert executed_commands == []
    launcher.retry_cleanup()
    assert executed_commands[-1] == ("scancel", "--quiet", "30")
