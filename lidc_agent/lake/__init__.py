"""Named bytes: datasets and results, stored by content and verified as they move."""
