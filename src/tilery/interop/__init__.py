"""Tilery inside other frameworks. Each module imports its own."""
