"""Point-in-time aggregates of event tables. Training and serving both run this code."""
