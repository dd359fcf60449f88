"""This package tells the user what a step is waiting for, and what could not be compiled."""
