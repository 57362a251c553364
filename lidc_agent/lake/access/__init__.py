"""Who may read a dataset: sharing, permits, their delegation to runners, and their withdrawal."""
