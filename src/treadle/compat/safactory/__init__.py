"""SAfactory's config pairs, and its buffer routes for slime."""
