"""Turns the recording of a one-device step into what each replica runs."""
