"""Readers and writers of the viewers' annotation formats."""
