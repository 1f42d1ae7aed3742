"""One module a format. Each finds the clouds, their splits and their cameras."""
