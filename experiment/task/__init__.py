"""The task file: its tables, the checks on them, and the learning process that they describe."""
