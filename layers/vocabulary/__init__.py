"""What the layers that hold a vocabulary share."""
