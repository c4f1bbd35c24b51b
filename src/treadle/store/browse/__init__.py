"""Questions that a person asks of a run. None takes much longer as its episodes grow in number."""
