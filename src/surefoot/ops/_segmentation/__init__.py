"""Losses, argmax and confusion matrix over logits that are resized on the fly."""
