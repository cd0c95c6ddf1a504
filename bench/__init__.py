"""Times writehead's attention against other implementations; see docs/performance.md."""
