"""Images, and running commands in isolation."""
