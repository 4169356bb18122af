"""Orbax folders and steps."""
