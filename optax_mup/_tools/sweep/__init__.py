"""The search for a learning rate on small models, for the sake of a large one."""
