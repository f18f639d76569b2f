"""What `EmbeddingBag` and the embeddings of a `FeatureSpace` share."""
