"""How each family of models writes its reasoning and its tool calls: read by a parser, enforced by a grammar."""
