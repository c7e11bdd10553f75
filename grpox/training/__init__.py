"""The train step, the loop, checkpoints and logs."""
