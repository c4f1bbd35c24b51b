"""The page that shows a run in a browser, and the server behind it."""
