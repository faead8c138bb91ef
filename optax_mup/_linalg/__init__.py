"""Linear algebra on one matrix at a time: arrays in, arrays out, no trees."""
