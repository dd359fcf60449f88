"""Holds the two ways in which this package reaches into a library: private names and hooks.

`names` looks up private names, `tf_private` lists TensorFlow's, and `hooks` wraps a function for
the length of a `with` block.
"""
