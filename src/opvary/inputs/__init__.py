"""From a variation to the torch arguments of its call."""
