"""Jobs done at a shell and graded on the state that they leave."""
