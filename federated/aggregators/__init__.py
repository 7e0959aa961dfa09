"""Aggregators that wrap the weighted mean: clipping, robust rules and anomaly detection."""
