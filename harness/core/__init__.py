"""The nouns that every other package speaks in, the worker that runs a step, and `conclude`.

Workers import all of it, so it needs only numpy and safetensors.
"""
