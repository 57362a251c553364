"""Programs that schedule their own tasks on warm executors, and the Pool that is one of them."""
