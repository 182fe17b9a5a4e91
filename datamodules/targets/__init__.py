"""What a model learns to predict: encoding, balancing and mixing labels."""
