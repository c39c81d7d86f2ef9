"""The long-running worker process, which claims, admits and executes runs."""
