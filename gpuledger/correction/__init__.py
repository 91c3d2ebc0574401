"""All of `--exact`: takes the neighbours out of the measurement that sizes an engine's cache.

In the wrapper, ranks.py has plugin.py write the plugin into a folder, and later collects the
results. In each of the engine's workers, vllm.py or sglang.py patches the measurements, and
meter.py asks the daemon how much the neighbours moved. The workers report through files (notes.py).
"""
