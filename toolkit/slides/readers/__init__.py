"""One small back end for each library. `choose` picks between them."""
