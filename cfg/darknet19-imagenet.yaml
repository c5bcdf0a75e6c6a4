# Darknet19 with Darknet's own recipe. Published: 72.9% top-1, 91.2% top-5.
# Source: pjreddie/darknet, cfg/darknet19.cfg with the batch size that it gives for training.
# Differs: in the ways that darknet-reference lists. Here the source computes batch norm's statistics over 64 images.
extends: darknet-reference
model: darknet19
