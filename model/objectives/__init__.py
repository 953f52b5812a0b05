"""What training minimises: the protocol, and one file an objective."""
