"""Objects in S3 buckets, as paths. `formats.paths` is the way in."""
