"""A V4 stand-in, and the adaptations that let real servers run with no weights or GPU."""
