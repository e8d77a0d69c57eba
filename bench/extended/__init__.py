"""Inputs, loads and interfaces for which the extension was not tuned."""
