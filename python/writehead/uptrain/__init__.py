"""Distils a model that `writehead convert` wrote from its original: python -m writehead.uptrain."""
