"""Equations as pure functions from arrays to arrays. They know no model, mesh or config."""
