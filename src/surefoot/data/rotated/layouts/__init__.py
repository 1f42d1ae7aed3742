"""Where each format keeps its files."""
