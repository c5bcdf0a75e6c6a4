"""The one definition of a network: a graph of named nodes without shapes, which `nn` and layer lists both build."""
