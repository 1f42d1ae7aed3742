"""One module per way of arranging images and masks, each with `recognise` and `read`."""
