"""The equations: arrays in, arrays out. No model, mesh or config."""
