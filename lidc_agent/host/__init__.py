"""What an agent takes from the machine: the clock, randomness and storage. The simulator passes its own."""
