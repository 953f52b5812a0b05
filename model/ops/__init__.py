"""The arithmetic that networks share. Each op picks the kernel for its devices."""
