"""Turns prompts into scored batches."""
