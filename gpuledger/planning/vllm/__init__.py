"""vLLM's rules for one engine on one kind of card.

    budget = weights + overhead + KV cache

weights.py and cache.py follow vLLM's source. overhead.py is an estimate. footprint.py joins them.
"""
