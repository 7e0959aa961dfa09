"""Simulated attackers, and what they aim for."""
