"""Token ids in, token ids and logprobs out."""
