"""`compile(embedding_optimizer=...)`: trains only the rows of a table that a batch touched."""
