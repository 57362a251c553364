"""The local backend: jobs as processes of this machine, each under a supervisor that outlives the agent."""
