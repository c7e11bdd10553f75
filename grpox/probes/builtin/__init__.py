"""The probes that come with grpox, a file each."""
