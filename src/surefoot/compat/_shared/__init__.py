"""What more than one of the adapted packages needs."""
