"""What users call around an optimizer: to start the weights, place the state, and check both."""
