"""The keyboard app: its page, the text that its user types, and the device that trains on it."""
