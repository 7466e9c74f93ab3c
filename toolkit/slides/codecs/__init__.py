"""Decoding one stored tile, and what its stream says about its colours."""
