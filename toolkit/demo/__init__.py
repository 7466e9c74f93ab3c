"""The whole job, on a synthetic cohort."""
