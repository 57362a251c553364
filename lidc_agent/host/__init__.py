"""What an agent takes from the machine: the clock, randomness and storage. `sim` hands in its own."""
