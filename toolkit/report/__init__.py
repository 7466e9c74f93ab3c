"""Pictures: the HTML report, and heat maps."""
