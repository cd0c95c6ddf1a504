"""Times writehead's attention against other implementations; see README.md."""
