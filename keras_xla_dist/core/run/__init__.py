"""Runs a plan on the replicas of this process."""
