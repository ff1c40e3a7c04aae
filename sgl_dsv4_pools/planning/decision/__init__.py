"""Whether the plugin helps a whole deployment, and what to change in its file."""
