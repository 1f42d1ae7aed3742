"""An example of a Surefoot plugin."""
