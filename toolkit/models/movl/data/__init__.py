"""Labelled images, in the forms in which people have them. Nothing here imports torch."""
