"""Modelled devices: their hardware, their links and when they are available."""
