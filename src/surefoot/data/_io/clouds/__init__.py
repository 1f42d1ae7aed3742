"""Point-cloud files, whatever the task."""
