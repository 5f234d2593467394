"""What `pronk check` learns of a machine before it loads the model."""
