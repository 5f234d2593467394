"""From a chat request to the text that the model continues."""

from pronk_server.prompts.families import family_of
from pronk_server.prompts.prompter import Prompt, Prompter

__all__ = ["Prompt", "Prompter", "family_of"]
