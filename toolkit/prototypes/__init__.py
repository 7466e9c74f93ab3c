"""Features to prototype bags, without torch."""
