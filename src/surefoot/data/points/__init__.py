"""Point clouds with a label for each point, and the images that see them."""
