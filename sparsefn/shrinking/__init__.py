"""Finding channels that go together, and cutting them out of a model."""
