"""This package runs a plan on the replicas of this process.

Start at `driver.py`, through which every step runs.
"""
