"""The one way in which tensors and messages travel between devices and between workers."""
