import os

# TensorFlow's Google Cloud client would otherwise look for a metadata server.
os.environ.setdefault("NO_GCE_CHECK", "true")
