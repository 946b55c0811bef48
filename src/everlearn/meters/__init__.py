"""Measures of memory and speed."""
