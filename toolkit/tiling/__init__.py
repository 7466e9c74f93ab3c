"""Slides to tiles: where the tissue is, where to cut, and the cutting."""
