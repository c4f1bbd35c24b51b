"""Sessions: conversations with the policy, recorded token for token."""
