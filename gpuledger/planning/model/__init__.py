"""Reads a model without loading it: where it is, its tensors' sizes, and its layers."""
