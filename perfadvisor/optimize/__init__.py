"""`perfadvisor optimize`: chooses a stack from one profile, and proves what it hands over."""
