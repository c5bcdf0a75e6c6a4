"""The processes of a kilonet job, their files, and the traffic between them."""
