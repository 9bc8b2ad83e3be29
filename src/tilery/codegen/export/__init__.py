"""Writes compiled graphs for programs that have neither Python nor Tilery."""
