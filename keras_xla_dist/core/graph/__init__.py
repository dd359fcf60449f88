"""Tools for TensorFlow's graphs that every stage of the pipeline shares.

`flow` defines the typed graph that the passes edit, `marks` the facts that one stage leaves for a
later one, and `op_facts` what is known about each type of operation.
"""
