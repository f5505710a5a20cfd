"""The `quickset` command and its HTTP server. No name in this package is public."""
