"""`analyze` and `verify`: from a request to a report."""
