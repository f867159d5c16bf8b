"""From a trained model to a smaller dense one: choosing what goes, and mending what stays."""
