"""Generated datasets, on which `surefoot demo` trains."""
