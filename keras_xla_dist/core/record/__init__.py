"""Records a step as one device would run it, with notes on where replicas must communicate.

A note is an identity operation that tells the partitioner which rule to apply to its tensors.
`record` is the entry point, and `tf_hooks` installs the hooks that leave the notes.
"""
