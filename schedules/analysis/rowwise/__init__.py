"""Recognising a function that treats each of its rows alone."""
