"""Feature files of CLAM, TRIDENT and STAMP, in and out."""
