"""Rewards: built-in verifiers, and users' functions in TRL's and verl's conventions."""
