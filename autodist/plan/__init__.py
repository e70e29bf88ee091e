"""Sharding rules and routes. Pure: every rank reaches the same decisions."""
