"""Other libraries, set up so that benchmarks and tests can run them beside Surefoot."""
