"""A model's folder as transformers and peft save it: its configs, quantisation and adapters."""
