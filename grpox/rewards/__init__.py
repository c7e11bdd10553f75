"""Verifiers, users' reward functions and the host callback that runs them."""
