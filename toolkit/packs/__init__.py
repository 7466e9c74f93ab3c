"""Sending bags to other sites, and joining what arrives."""
