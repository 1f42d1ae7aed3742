"""What every operator stands on: declaring, launching, threading and checking values."""
