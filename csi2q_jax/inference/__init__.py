"""A trained model: identification, pooling, enrollment and serialization."""
