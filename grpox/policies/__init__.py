"""Sampling from a language model, and scoring given tokens with it."""
