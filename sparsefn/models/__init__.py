"""Reading and running a user's model: its leaves, its layers and its activations."""
