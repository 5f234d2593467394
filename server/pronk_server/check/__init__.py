"""`pronk check`: a first run on a user's own machine and weights."""
