"""Which tenant owns which hardware, as the guarantees of a configuration say."""
