"""`extend`: a copy of a model whose vocabularies have grown, and which predicts as it did."""
