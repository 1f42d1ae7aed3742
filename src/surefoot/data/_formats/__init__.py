"""One module a dataset format. Each registers itself."""
