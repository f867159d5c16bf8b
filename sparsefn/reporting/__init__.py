"""One page that shows what compression did to a model."""
