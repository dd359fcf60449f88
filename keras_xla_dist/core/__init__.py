"""The core traces a step once, cuts it around its communication, and runs it.

It works on TensorFlow's graphs and knows nothing of Keras. `pipeline.py` gives the order of its
stages, and `run/driver.py` runs the result.
"""
