"""The built-in methods: shared parts, one file per paper, and the rules that combine them."""
