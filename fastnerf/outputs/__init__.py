"""What is made from a trained run."""
