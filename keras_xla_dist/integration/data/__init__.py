"""From the data that the user passed to each replica's rows of each step."""
