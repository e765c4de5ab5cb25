"""What a gate saves and loses on new images, beside simpler rules."""
