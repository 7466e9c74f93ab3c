"""The one per-slide runner: sharding, resuming, isolation and progress."""
