"""Which points each camera sees."""
