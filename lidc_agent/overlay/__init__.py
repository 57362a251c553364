"""Who is there and how far: members, announcements, links and liveness."""
