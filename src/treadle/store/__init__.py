"""The run's ledger. No other package speaks SQL."""
