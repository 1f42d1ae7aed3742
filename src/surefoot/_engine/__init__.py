"""The one trainer. It knows tasks only through the `Task` protocol."""
