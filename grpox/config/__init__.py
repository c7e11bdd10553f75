"""Every setting, and how files, flags and keywords become a checked config."""
