"""The operator's files and pasted text, read into the commands that start servers."""
