"""Options and messages. A step is imported only when it runs."""
