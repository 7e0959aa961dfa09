"""The signed record of who contributed to each round. See `docs/ledger.md`."""
