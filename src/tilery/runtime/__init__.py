"""Loads machine code and calls it. It knows code and signatures, never IR."""
