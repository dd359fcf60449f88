"""Says, in the user's terms, what a step costs and what could not be compiled."""
