"""Records what one replica does, with a marker wherever replicas must communicate."""
