"""The tables of the task file. `task_settings.py` has the general ones, and each feature has its own."""
