"""`pronk bench`, a load generator for any OpenAI-compatible server. Its flags and result file are its interface."""
