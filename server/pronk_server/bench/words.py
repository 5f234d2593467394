"""Random text of a given length in tokens, made without a tokenizer."""

from typing import NamedTuple

import numpy as np

# Common enough that most vocabularies spell each, with the space before it, as one token.
_TEXT = """
the of and to in is was for on that with as by at from this have not are but they all one were when there can which
their time will about many then them would like these long make thing see two look more day could come did number
sound most people over know water than call first who may down side been now find any new work part take get place
made live where after back little only round man year came show every good give our under name very through just form
great think say help low line turn cause much mean before move right boy old too same tell does set three want air
well also play small end put home read hand port large add even land here must big high such follow act why ask men
change went light kind off need house picture try again animal point mother world near build self earth father head
stand own page should country found answer school grow study still learn plant cover food sun four between state keep
eye never last let thought city tree cross farm hard start might story saw far sea draw left late run while press
close night real life few north open seem together next white children begin got walk example paper group always music
"""
WORDS = np.array(_TEXT.split(), dtype=object)


class Ruler(NamedTuple):
    """How a server counts a prompt: `overhead`, as for a chat template, and `per_word` for each word."""

    overhead: int = 0
    per_word: float = 1.0

    def text(self, rng: np.random.Generator, tokens: int) -> str:
        return " ".join(rng.choice(WORDS, max(round(tokens / self.per_word), 1)))
