"""The tables of the task file that belong to one feature each."""
