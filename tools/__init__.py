"""What `./dev` is made of. It runs on Python 3.9 and later, with the standard library alone."""
