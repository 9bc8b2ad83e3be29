"""Operators that are written in the tile language. Importing them fills the operator table."""
