"""Picks each sequence's next token, exactly and without a sort, from a vocabulary that may be split among ranks.

Tokens race. Each has an exponential clock, and runs at its weight over its clock. The fastest of any set of tokens is
a draw from that set. Min-p, top-k and top-p each keep the tokens from some score up, so whatever they keep, the
winner is a *record*: a token faster than all that score higher. There are few records, and the records of a whole are
among those of its parts. So parts of a vocabulary need exchange only *heats*, short lists of their records.

`race` gives the heats of a slice, and `merge` makes one of several. `top_k_floors` and `weigh` find what top-k and
top-p keep, and `pick` takes the fastest of that. `accept` keeps the drafts that were picked again.
"""
