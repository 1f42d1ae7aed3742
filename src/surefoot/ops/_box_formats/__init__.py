"""Converters between ways of writing a box. They are plain torch, and never wait for the device."""
