"""The ranks of a job: starting them, the traffic between them, and ending them when one fails."""
