"""Prompt files, generated tasks and prompt rendering."""
