"""Slides to tiles, features, prototype bags and slide classifiers."""

__version__ = "0.1.0"
