"""`--trace`: who made a bad value, and which call a real GPU fault came from."""
