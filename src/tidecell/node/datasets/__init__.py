"""The datasets that one machine caches."""
