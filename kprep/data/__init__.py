"""Where rows come from: files, streams of batches, schemas, and tf.data."""
