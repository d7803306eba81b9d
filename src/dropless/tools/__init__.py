"""Commands beside training: each takes plain arguments, and the command line only calls it."""
