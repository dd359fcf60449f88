"""Records a model's steps with what the core needs to know of Keras, and runs them."""
