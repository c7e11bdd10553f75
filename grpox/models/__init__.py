"""Flax decoders, their sharding, and Transformers checkpoints in and out."""
