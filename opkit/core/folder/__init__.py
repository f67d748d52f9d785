"""An op's files: running them, their digest, installed packages of ops, and the templates."""
