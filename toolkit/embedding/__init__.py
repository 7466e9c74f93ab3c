"""Tiles to features. All but `step` need only torch, timm and numpy."""
