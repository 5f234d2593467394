"""DeepSeek-V4's attention: one softmax over a sliding window, compressed entries and a sink.

A row is every head's key and value. An *entry* is a row that stands for several tokens.
"""
