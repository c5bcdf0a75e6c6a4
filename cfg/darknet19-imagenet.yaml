# Darknet19. Published: 72.9% top-1, 91.2% top-5.
# Source: pjreddie/darknet, cfg/darknet19.cfg with its training batch.
# Differs: as darknet-reference does. Their batch norm takes 64 images.
extends: darknet-reference
model: darknet19
