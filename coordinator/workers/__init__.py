"""Aggregation workers: processes that add up a part of each round for the coordinator."""
