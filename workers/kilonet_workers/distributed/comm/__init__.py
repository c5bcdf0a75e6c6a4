"""Traffic between ranks. Communicators move buffers and objects, and know nothing of models."""
