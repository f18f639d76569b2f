"""The layer protocol, and what Keras needs around it: calls, `adapt` and saving."""
