"""Finding slides, and reading their pixels and scale."""
