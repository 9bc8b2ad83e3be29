"""Tilery against the fastest peer, interleaved in one run. `make bench` runs it all."""
