"""The insides of `treekit.reverb`. Importing any of them first checks for the client's packages."""

from treekit._core.errors import import_extra

for _module in ("grpc", "google.protobuf", "cramjam"):
    import_extra(_module, "grpcio protobuf cramjam", "treekit.reverb")
