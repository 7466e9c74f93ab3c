"""Who is in a study: its slides, patients and sites, and its splits. No torch."""
