"""Data sets, and their cutting into tasks."""
