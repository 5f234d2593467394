"""Matrix products, and the FP8 format that they take."""
