"""Instances models, by multiple-instance learning (MIL): ProtoMixer and its baselines."""
