"""GA4GH TES: turns tasks into jobs, and moves their files between the lake and the stores that the admin lists."""
