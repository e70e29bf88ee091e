"""Ops that say where values lie: reshards, and crossing to local parts."""
