"""The runner: data readers, tasks, the result store and tables. Installed as `quantlib_tasks`."""
